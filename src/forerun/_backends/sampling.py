"""What the host and the tensor sampler agree on, wherever that sampler runs."""

# The columns of a `settings` tensor.
SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
BROKEN = -1  # as a token: the row had no finite logit


def noise_key(noise_seed: int, position: int) -> tuple[int, int]:
    """The low and high halves of SplitMix64's output for this output position."""
    x = (noise_seed + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    x ^= x >> 31
    return x % 2**32, x >> 32
