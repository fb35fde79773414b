"""`python -m devkit MODULE ...` runs that module's `main`.

It is loaded under `fairlane.devkit`, which is not installed, so that its `..` imports work.
"""

import sys
from importlib import import_module
from pathlib import Path

import_module("fairlane").__path__.append(str(Path(__file__).parent.parent))
import_module(f"fairlane.devkit.{sys.argv.pop(1)}").main()
