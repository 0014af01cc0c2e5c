"""Load options and generation settings: types, defaults, limits and help, each in one place."""
