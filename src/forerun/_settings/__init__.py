"""Load options and generation settings: their types, defaults, limits and help, each in one place."""
