"""Reports: a table and a prompt in, the table with its answers out.

A report is one batch. Its input file has the table and the prompt attached, so it needs no state
of its own, and any replica can answer for it. Child processes run the code of `fairlane run`, to
turn the table into the batch's input, and the batch's results into the download.
"""
