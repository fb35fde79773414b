"""Marks for a test's cases."""

import pytest


def mostly_slow(cases, quick=1):
    """`make check` runs the first few cases, and `make test` all of them."""
    cases = [each if isinstance(each, tuple) else (each,) for each in cases]
    return [
        pytest.param(*case, marks=[] if index < quick else pytest.mark.slow)
        for index, case in enumerate(cases)
    ]
