"""What a model is: its architecture, its weights and the one forward pass."""
