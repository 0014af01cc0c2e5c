"""`forerun download`"""

import argparse

from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats import hub
from forerun._formats.hub_cache import Repository
from forerun._formats.source import hub_name, local_model
from forerun._progress import wanted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress bars (default: on a terminal)",
    )


def run(arguments: argparse.Namespace) -> None:
    source = source_from(arguments)
    if path := local_model(source):
        say(f"{source} is a path on this machine, so there is nothing to download")
    else:
        name, selector = hub_name(source)
        try:
            path = hub.download(name, selector, progress=wanted(arguments.progress))
        except hub.Unreachable as error:
            if not (path := Repository(name).find(selector, weights=True)):
                raise
            say(f"{source} is on this machine, but may not be the newest revision: {error.reason}")
    write_text(f"{path.absolute()}\n")
