"""Finding and reading files. Nothing here knows what the tensors mean."""
