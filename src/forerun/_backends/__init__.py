"""What runs a step. The engine sees only protocol.py."""
