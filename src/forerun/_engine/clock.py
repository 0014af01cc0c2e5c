"""Times and counts one request."""

import time
from dataclasses import dataclass

from forerun._results import Stats


@dataclass(slots=True)
class Clock:
    """Points in time are readings of time.perf_counter()."""

    load_ms: float
    called: float
    tokenize_seconds: float
    prompt_tokens: int
    started: float | None = None
    first_token: float = 0.0
    cached_tokens: int = 0
    generated_tokens: int = 0
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    device_syncs: int = 0
    sample_seconds: float = 0.0
    vision_seconds: float = 0.0

    def start(self, cached_tokens: int, disk_seconds: float, vision_seconds: float) -> None:
        """Fetching a prompt from the disk counts as prefill."""
        if self.started is None:
            self.started, self.cached_tokens = time.perf_counter() - disk_seconds, cached_tokens
            self.vision_seconds = vision_seconds

    def count_pass(self, guesses: int, sample_seconds: float) -> None:
        self.passes += 1
        self.drafted_tokens += guesses
        self.sample_seconds += sample_seconds

    def count_token(self, guessed: bool) -> None:
        if not self.generated_tokens:
            self.first_token = time.perf_counter()
        self.generated_tokens += 1
        self.accepted_tokens += guessed

    def stats(self, reasoning_tokens: int) -> Stats:
        """The stats of an output whose last token has just been counted."""
        ended = time.perf_counter() if self.generated_tokens > 1 else self.first_token
        total, ttft = 1000 * (ended - self.called), 1000 * (self.first_token - self.called)
        prefill = 1000 * (self.first_token - (self.started or self.called))
        tokenize, vision = 1000 * self.tokenize_seconds, 1000 * self.vision_seconds
        return Stats(
            load_ms=self.load_ms,
            total_ms=total,
            ttft_ms=ttft,
            queue_ms=max(0.0, ttft - tokenize - vision - prefill),
            tokenize_ms=tokenize,
            prefill_ms=prefill,
            decode_ms=total - ttft,
            sample_ms=1000 * self.sample_seconds,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.generated_tokens,
            prefill_tps=_rate(self.prompt_tokens - self.cached_tokens, prefill),
            decode_tps=_rate(self.generated_tokens - 1, total - ttft),
            total_tps=_rate(self.generated_tokens, total),
            decode_passes=self.passes - 1,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            device_syncs=self.device_syncs,
            reasoning_tokens=reasoning_tokens,
            vision_ms=vision,
        )


def _rate(tokens: int, milliseconds: float) -> float | None:
    return 1000 * tokens / milliseconds if tokens > 0 and milliseconds > 0 else None
