"""Decides who holds which page of the KV cache. The pages themselves live in a backend."""
