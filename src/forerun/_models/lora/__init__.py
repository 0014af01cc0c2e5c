"""Reads LoRA adapters from their files, and fits them to a network."""
