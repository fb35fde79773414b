"""Which waiting jobs a worker claims."""
