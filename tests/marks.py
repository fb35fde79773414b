"""Marks for a test's cases."""

import pytest


def mostly_slow(cases):
    """`make check` runs the first case, and `make test` all of them."""
    cases = [each if isinstance(each, tuple) else (each,) for each in cases]
    return [
        pytest.param(*case, marks=pytest.mark.slow if index else [])
        for index, case in enumerate(cases)
    ]
