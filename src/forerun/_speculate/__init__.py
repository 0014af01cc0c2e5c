"""Guessing ahead. A guess can only save time: every token is still sampled as it would have been."""
