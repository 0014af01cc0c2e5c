"""`forerun info`"""

import argparse
import json

from forerun._api.preview import Download, Preview, preview
from forerun._cli.flags import options_from
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.report import counted
from forerun._cli.terminal import write_text
from forerun._formats.files import shown_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    add_source(parser, with_options=True)


def run(arguments: argparse.Namespace) -> None:
    facts = preview(source_from(arguments), options_from(arguments))
    if arguments.json:
        print(json.dumps(facts.to_dict()))
        return
    for label, text in _lines(facts):
        if text:  # a program from another exporter says little about itself
            write_text(f"{label:<15}{text}\n")


def _lines(facts: Preview) -> list[tuple[str, str]]:
    info = facts.info
    place = [
        f"{info.backend} on {info.device}",
        info.instruction_set,
        counted(info.threads, "thread"),
    ]
    lazy = info.device == "cpu" and info.backend != "executorch"
    taken = "taken as it is used" if lazy else "reserved while loading"
    cache = f"up to {shown_bytes(info.cache_bytes)}, {taken}"
    cache += f"; {info.kv_cache}" if info.kv_cache else ""
    run_as = _shares(info.weight_formats), shown_bytes(info.weight_bytes)
    sampling = ", ".join(
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {json.dumps(value)}"
        for name, value in facts.sampling.items()
    )
    return [
        ("model", info.source),
        ("path", str(facts.path or "none; it is supported, but not downloaded")),
        ("family", info.family + (f", {counted(facts.layers, 'layer')}" if facts.layers else "")),
        ("parameters", f"{info.parameters:,}" if info.parameters else ""),
        ("vocabulary", f"{info.vocabulary:,} tokens"),
        ("context", f"{info.context:,} tokens"),
        ("chat template", "yes" if facts.chat_template else "none; use --raw"),
        ("sampling", sampling or "the model sets no defaults"),
        ("stored as", _shares(facts.stored_formats)),
        ("run as", "; ".join(filter(None, run_as))),
        ("draft head", info.draft_head or ""),
        ("KV cache", cache if info.cache_bytes else ""),
        (
            "memory",
            f"{shown_bytes(facts.memory_bytes)}: {'enough' if facts.fits else 'too little'}",
        ),
        ("disk", _disk(facts.disk) if facts.disk else ""),
        ("backend", ", ".join(filter(None, place))),
        ("reproducible", "yes: one seed, one text" if info.reproducible else "no"),
        *(("note", note) for note in info.notes),
    ]


def _disk(disk: Download) -> str:
    packed = f" and {shown_bytes(disk.packed_bytes)} to pack" if disk.packed_bytes else ""
    return (
        f"{shown_bytes(disk.download_bytes)} to download{packed}; "
        f"{shown_bytes(disk.free_bytes)} free: {'enough' if disk.fits else 'too little'}"
    )


def _shares(counts: dict[str, int]) -> str:
    total = sum(counts.values())
    return ", ".join(
        f"{name} {count / total:.0%}" if count >= total / 100 else f"{name} <1%"
        for name, count in counts.items()
    )
