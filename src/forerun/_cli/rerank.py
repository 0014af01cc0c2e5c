"""`forerun rerank`"""

import argparse
import functools
import heapq
import itertools
import json
import operator
from collections.abc import Iterable

from forerun import SettingError
from forerun._api.model import runtime_of
from forerun._cli.flags import load_model, options_from
from forerun._cli.retrieval import Record, Results, add_retrieval_flags, refuse_named_adapters
from forerun._cli.terminal import write_text
from forerun._cli.texts import add_text_flags, files_named, read_texts
from forerun._settings.fields import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s QUERY [DOCUMENT ...] [options]"
    parser.epilog = 'Each document gets a line of JSON with its "score". Higher is more relevant.'
    add = parser.add_argument
    add("query", nargs="?", metavar="QUERY", help="what the documents are scored for")
    add_text_flags(parser, "document")
    add("--top", type=int, metavar="N", help="only the N best, best first (default: all, in order)")
    add_retrieval_flags(parser, "rerank")


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.query or "").strip():
        raise SettingError('give a query first, as in `forerun rerank "Who won?" --file lines.txt`')
    if arguments.top is not None:
        whole(1).check("--top", arguments.top)
    refuse_named_adapters(options_from(arguments))
    files = files_named(arguments, "document")
    with load_model(arguments) as model:
        reranking = runtime_of(model).reranking
        ask = functools.partial(reranking, arguments.query, truncate=arguments.truncate)
        results = Results(model, ask, "document", arguments)
        groups: Iterable[list[Record]] = (
            [
                {"index": record["index"], "score": event.score}
                | record
                | ({} if text.file and not text.line else {"text": text.text})
                for text, record, event in group
            ]
            for group in results.of(read_texts(arguments.texts, files, whole=arguments.whole))
        )
        if arguments.top:
            records = itertools.chain.from_iterable(groups)
            groups = [heapq.nlargest(arguments.top, records, operator.itemgetter("score"))]
        for group in groups:
            write_text("".join(json.dumps(record) + "\n" for record in group))
        results.report()
