"""Runs the benchmarks as `fairlane.devkit`, which is not installed, so that `..` imports work."""

from importlib import import_module
from pathlib import Path

import_module("fairlane").__path__.append(str(Path(__file__).parent.parent))
import_module("fairlane.devkit.benchmarks").main()
