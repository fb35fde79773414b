"""Runs a prompt over a table's rows, and keeps the answers so that nothing is computed twice.

`spec.py` says what to run. `run.py` runs it on a service, and `offline.py` is for a caller that
sends the batch itself. Nothing here prints.
"""
