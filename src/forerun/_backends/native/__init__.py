"""The CPU backend, on the C++ core."""
