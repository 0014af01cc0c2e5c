"""Has a model teach a draft head of its own, from text that it writes."""
