"""Stats for people."""

from collections.abc import Iterable

from forerun import Info, Stats


def duration(milliseconds: float) -> str:
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:.2f} s"
    return f"{milliseconds:.0f} ms" if milliseconds >= 10 else f"{milliseconds:.1f} ms"


def rate(tokens_a_second: float | None) -> str:
    return "" if tokens_a_second is None else f", {tokens_a_second:.1f} tokens/s"


def counted(number: int, one: str, many: str | None = None) -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def generated(stats: Stats) -> str:
    thought = f" ({stats.reasoning_tokens} of reasoning)" if stats.reasoning_tokens else ""
    return counted(stats.generated_tokens, "token") + thought


def describe(info: Info) -> str:
    formats = "+".join(name for name, n in info.weight_formats.items() if n > info.parameters / 100)
    place = info.instruction_set or f"{info.backend} on {info.device}"
    size = f"{info.parameters / 1e6:.0f}M {info.family}" if info.parameters else ""
    return ", ".join(filter(None, [size, formats, place, counted(info.threads, "thread")]))


def report(info: Info, stats: Stats, finish_reason: str, seed: int) -> str:
    s = stats
    pictures = [("pictures", s.vision_ms, "decoded and encoded")] if s.vision_ms else []
    lines = [
        ("load", s.load_ms, describe(info)),
        (
            "first token",
            s.ttft_ms,
            f"tokenize {duration(s.tokenize_ms)} + queue {duration(s.queue_ms)}"
            f"{' + pictures' * len(pictures)} + prefill",
        ),
        *pictures,
        (
            "prefill",
            s.prefill_ms,
            f"{counted(s.prompt_tokens, 'token')} ({s.cached_tokens} cached){rate(s.prefill_tps)}",
        ),
        (
            "decode",
            s.decode_ms,
            f"{counted(s.decode_passes, 'pass', 'passes')}{rate(s.decode_tps)}, "
            f"{s.accepted_tokens} of {counted(s.drafted_tokens, 'guess', 'guesses')} kept",
        ),
        ("sampling", s.sample_ms, f"within the above; {counted(s.device_syncs, 'device sync')}"),
        (
            "total",
            s.total_ms,
            f"{generated(s)}{rate(s.total_tps)}, finish: {finish_reason}, seed {seed}",
        ),
    ]
    return table(lines, info.notes)


def table(lines: Iterable[tuple[str, float, str]], notes: Iterable[str]) -> str:
    """Each line has a label, milliseconds and details."""
    rows = [f"{label:<12}{duration(time):>8}  {detail}" for label, time, detail in lines]
    return "\n".join(rows + [f"note: {note}" for note in notes])
