"""Reads a table or a folder, fills in a prompt for each row, and writes the rows back with answers.

Nothing here calls a service. `prompted.py` joins the steps.
"""

from typing import Literal

# What becomes of a row that does not fit the model's context.
Long = Literal["fail", "truncate", "split"]

# A run keeps its progress in a folder that is named after its output.
PROGRESS_SUFFIX = ".fairlane"
