"""Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun._results import Stats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 2.5, 5)]
# Each counter adds up the field of Stats that has its name.
_TOKEN_COUNTS = {
    "prompt_tokens": "Prompt tokens of finished answers",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Tokens of finished answers",
    "drafted_tokens": "Guessed tokens that were checked",
    "accepted_tokens": "Guessed tokens that were kept",
}


class Metrics:
    def __init__(self, load: Callable[[], tuple[int, int]]) -> None:
        """`load` says how many answers are running, and how many are waiting."""
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"forerun_{name}", description, labels, registry=registry)

        def seconds(name: str, description: str) -> Histogram:
            name = f"forerun_{name}_seconds"
            return Histogram(name, description, buckets=_SECONDS, registry=registry)

        self._errors = counter("errors", "Requests that ended in an error", "status")
        self.abandoned = counter("abandoned_requests", "Requests whose client left early")
        self._answers = counter("answers", "Finished answers", "finish_reason")
        self._tokens = {name: counter(name, text) for name, text in _TOKEN_COUNTS.items()}
        self._inputs = counter("inputs", "Texts that were embedded or reranked", "use")
        self._input_tokens = counter("input_tokens", "Tokens of those texts", "use")
        self._first_token = seconds("time_to_first_token", "From a request to its first token")
        self._per_token = seconds("time_per_output_token", "An answer's mean after its first token")
        self._queue = seconds("queue", "Waiting before prefill began")
        self._vision = seconds("vision", "Waiting for pictures, of the answers that had to")
        running = Gauge("forerun_running_answers", "Answers being computed", registry=registry)
        waiting = Gauge("forerun_waiting_answers", "Answers in the queue", registry=registry)
        running.set_function(lambda: load()[0])
        waiting.set_function(lambda: load()[1])

    def count_error(self, status: int) -> None:
        self._errors.labels(status).inc()

    def record_input(self, use: str, tokens: int) -> None:
        self._inputs.labels(use).inc()
        self._input_tokens.labels(use).inc(tokens)

    def record(self, finish_reason: str, stats: Stats) -> None:
        self._answers.labels(finish_reason).inc()
        for name, counter in self._tokens.items():
            counter.inc(getattr(stats, name))
        self._first_token.observe(stats.ttft_ms / 1000)
        self._queue.observe(stats.queue_ms / 1000)
        if stats.vision_ms:
            self._vision.observe(stats.vision_ms / 1000)
        if stats.decode_tps:
            self._per_token.observe(1 / stats.decode_tps)
