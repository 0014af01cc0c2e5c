"""Speculative decoding. It changes only the speed: every token is sampled as without it."""
