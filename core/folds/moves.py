"""What a job's move to another lane or priority changes."""

import math

from ...schemas import wire
from ...schemas.jobs import MAX_LIFE_S, JobState
from ...schemas.lanes import TOP_PRIORITY, Lane, lane_of
from ...schemas.policy import Policy


def move_event(job: JobState, priority: int, lane: Lane, policy: Policy, now: float) -> wire.Moved:
    """The event that moves a job to the lane which admission gave it, perhaps below `priority`'s.

    A job that had its old lane's TTL gets the new lane's, counted from now. That never brings its
    deadline closer, or hurrying a job could be what makes it expire.
    """
    spec, demoted = job.spec, lane is not lane_of(priority)
    ttl_s = spec.ttl_s
    if spec.has_lanes_ttl and lane is not spec.lane and not job.attempt:
        waited_s = max(0, math.ceil(now - job.eligible_at))
        ttl_s = max(ttl_s, min(waited_s + policy.ttl_s(lane), MAX_LIFE_S))
    return wire.Moved(
        id=job.id,
        number=job.times_moved + 1,
        lane=lane,
        priority=TOP_PRIORITY[lane] if demoted else priority,
        ttl_s=ttl_s,
        demoted=demoted,
    )
