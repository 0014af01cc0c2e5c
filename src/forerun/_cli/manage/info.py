"""`forerun info`"""

import argparse
import json

from forerun._api.preview import Download, Preview, preview
from forerun._cli.flags import options_from
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.report import counted
from forerun._cli.terminal import write_text
from forerun._formats.adapter_files import base_of, is_adapter
from forerun._formats.files import shown_bytes
from forerun._formats.remote import HubFiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    add_source(parser, with_options=True)


def run(arguments: argparse.Namespace) -> None:
    source, options = source_from(arguments), options_from(arguments)
    facts = preview(source, options)
    base = _base(source) if facts.info.lora and not options.get("lora") else None
    if arguments.json:
        print(json.dumps(facts.to_dict() | ({"base_model": base} if base else {})))
        return
    for label, text in _lines(facts, base):
        if text:  # a program from another exporter says little about itself
            write_text(f"{label:<15}{text}\n")


def _base(source: str) -> str | None:
    """If an adapter is named as the model."""
    with HubFiles() as files:
        path = files.find(source)
        return base_of(source, path, files) if is_adapter(path, files) else None


def _lines(facts: Preview, base: str | None) -> list[tuple[str, str]]:
    info = facts.info
    adapters = [info.lora or ""]
    if isinstance(info.lora, dict):
        adapters = [f"{name}: {source}" for name, source in info.lora.items()]
    only_retrieves = bool(info.capabilities) and "completion" not in info.capabilities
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
    writing = [
        ("chat template", "yes" if facts.chat_template else "none; use --raw"),
        ("sampling", sampling or "the model sets no defaults"),
    ]
    return [
        ("model", info.source),
        ("base model", base or ""),
        ("path", str(facts.path or "none; it is supported, but not downloaded")),
        ("family", info.family + (f", {counted(facts.layers, 'layer')}" if facts.layers else "")),
        ("parameters", f"{info.parameters:,}" if info.parameters else ""),
        ("vocabulary", f"{info.vocabulary:,} tokens"),
        ("context", f"{info.context:,} tokens"),
        ("capabilities", ", ".join(info.capabilities)),
        ("embedding", counted(info.embedding_size, "dimension") if info.embedding_size else ""),
        *([] if only_retrieves else writing),
        ("stored as", _shares(facts.stored_formats)),
        ("run as", "; ".join(filter(None, run_as))),
        *(("adapter", str(adapter)) for adapter in adapters),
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
