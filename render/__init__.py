"""Requests into token ids, and generated tokens into replies. Never imports torch."""
