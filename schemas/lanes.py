"""The three lanes, and how priorities map onto them."""

from enum import StrEnum


class Lane(StrEnum):
    """Declared from most to least urgent."""

    INTERACTIVE = "interactive"
    STANDARD = "standard"
    BATCH = "batch"


LANE_ORDER = {lane: index for index, lane in enumerate(Lane)}

# The priority of a job that names only its lane.
USUAL_PRIORITY = {Lane.INTERACTIVE: 0, Lane.STANDARD: 5, Lane.BATCH: 10}

# The most urgent priority that a lane below interactive can hold.
TOP_PRIORITY = {Lane.STANDARD: 1, Lane.BATCH: 10}


def lane_of(priority: int) -> Lane:
    if priority < TOP_PRIORITY[Lane.STANDARD]:
        return Lane.INTERACTIVE
    return Lane.STANDARD if priority < TOP_PRIORITY[Lane.BATCH] else Lane.BATCH
