"""Picture encoders, and what a language model needs to know of them."""
