"""The public calls. The package's top level names what is public."""
