"""The parts that layers are made of. Each file has one block: its config, and how it runs."""
