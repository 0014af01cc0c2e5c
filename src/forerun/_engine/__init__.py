"""One loop: choose work, run it, record it."""
