"""`forerun list`"""

import argparse
import dataclasses
import json

from forerun._cli.manage.holdings import Holding, holdings
from forerun._cli.terminal import say, write_text
from forerun._formats.files import shown_bytes
from forerun._formats.hub_cache import hub_folder
from forerun._formats.packed import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the models as a JSON array")


def run(arguments: argparse.Namespace) -> None:
    models = holdings()
    if arguments.json:
        print(json.dumps([dataclasses.asdict(model) for model in models], default=str))
        return
    if models:
        rows = [("MODEL", "DOWNLOADED", "PACKED", ""), *map(_row, models)]
        width = max(len(row[0]) for row in rows)
        for source, downloaded, packed, remark in rows:
            write_text(
                f"{source:<{width}}  {downloaded:>10}  {packed:>9}  {remark}".rstrip() + "\n"
            )
    else:
        say("There are no models here yet; `forerun download` fetches one.")
    say(f"Downloads are kept in {hub_folder()}, packed weights in {cache_folder()}.")


def _row(model: Holding) -> tuple[str, str, str, str]:
    packed = shown_bytes(model.packed_bytes) if model.packed_bytes else "-"
    if model.downloaded_bytes is None:
        return model.source, "-", packed, "your own files" if model.path else "its files are gone"
    remark = "" if model.path else "incomplete"
    return model.source, shown_bytes(model.downloaded_bytes), packed, remark
