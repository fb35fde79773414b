"""Pure decisions about batches: how many rows to queue, in which order, and in which lane.

A deadline needs no scheduler of its own. A tenant's rows get its share of the batch lane, and can
get its share of the standard lane too, if they are moved there. `history` notes what every flow has
been served, and `outlook` turns that into the rates that a tenant can expect with and without
moving rows. From those, `plan` says how much work must move now and when each batch should end.
`planner` picks the rows, and `windows` orders one tenant's batches within its share.
"""
