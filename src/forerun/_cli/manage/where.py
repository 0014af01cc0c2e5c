"""`forerun where`"""

import argparse

from forerun._cli.manage.holdings import own_files
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats.packed import packed_files
from forerun._formats.source import is_program, locate_offline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--packed", action="store_true", help="print its packed weights instead")


def run(arguments: argparse.Namespace) -> None:
    paths = [source := locate_offline(source_from(arguments))]
    if arguments.packed:
        paths = [path for path in packed_files(own_files(paths[0])) if path.suffix == ".packed"]
        if is_program(source):
            say("An exported program is run as it is, with no packed weights.")
        elif not paths:
            say("It has no packed weights; the native backend makes them when it first loads it.")
    for path in paths:
        write_text(f"{path.absolute()}\n")
