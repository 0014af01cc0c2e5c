"""Batch jobs: a file of requests in, a file of results out, here or on Ray."""
