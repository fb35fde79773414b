"""Chat completions. Other protocols for conversations translate into this one."""
