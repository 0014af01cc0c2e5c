"""`forerun embed`"""

import argparse
import functools
import json

from forerun._api.model import runtime_of
from forerun._batch.vectors import vector_json, with_json
from forerun._cli.flags import load_model, options_from
from forerun._cli.retrieval import Results, add_retrieval_flags, refuse_named_adapters
from forerun._cli.terminal import write_text
from forerun._cli.texts import add_text_flags, files_named, read_texts
from forerun._settings.fields import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [TEXT ...] [options]"
    parser.epilog = 'Each text gets a line of JSON with its "embedding", in order.'
    add_text_flags(parser, "text")
    add_vector_flags(parser)
    add_retrieval_flags(parser, "embedding")


def add_vector_flags(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--dimensions", type=int, metavar="N", help="keep only the first N of each vector")
    add("--prompt-name", metavar="NAME", help="put this prompt of the model's before each text")


def run(arguments: argparse.Namespace) -> None:
    if arguments.dimensions is not None:
        whole(1).check("--dimensions", arguments.dimensions)
    refuse_named_adapters(options_from(arguments))
    files = files_named(arguments, "text")
    with load_model(arguments) as model:
        ask = functools.partial(
            runtime_of(model).embedding,
            dimensions=arguments.dimensions,
            prompt_name=arguments.prompt_name,
            truncate=arguments.truncate,
        )
        results = Results(model, ask, "text", arguments)
        for group in results.of(read_texts(arguments.texts, files, whole=arguments.whole)):
            lines = (
                with_json(json.dumps(record), "embedding", vector_json(event.vector)) + "\n"
                for _, record, event in group
            )
            write_text("".join(lines))
        results.report()
