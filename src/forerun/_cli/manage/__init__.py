"""The commands that look after the models on this machine."""
