"""The HTTP service: it admits jobs and reports on them."""
