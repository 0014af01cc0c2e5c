"""The prefix cache on disk. It is imported only by a load that asks for it."""
