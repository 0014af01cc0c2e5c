"""Guessing ahead. Only the time changes: every token is still sampled as it would have been."""
