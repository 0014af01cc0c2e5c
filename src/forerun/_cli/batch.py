"""`forerun batch`"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Generator

from forerun import ForerunError, SettingError
from forerun._batch import cluster
from forerun._batch.answering import Record
from forerun._batch.job import BatchJob, open_job
from forerun._batch.workers import answer_here, open_answerer
from forerun._cli.batch_recipe import recipe_for
from forerun._cli.embed import add_vector_flags
from forerun._cli.flags import (
    Quiet,
    add_model_flags,
    add_setting_flags,
    options_from,
    settings_from,
)
from forerun._cli.report import counted
from forerun._cli.terminal import say
from forerun._progress import job_progress
from forerun._settings.fields import whole
from forerun._settings.options import resolve_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IN OUT [options]"
    parser.epilog = (
        'A request is like {"id": "a", "prompt": "Hello", "max_tokens": 50}, or has "messages". '
        'For an embedding model it is like {"text": "Hello"}, and for a reranker it has "query" '
        'and "documents". '
        "Its own settings override the flags. If a job stops, the same command resumes it."
    )
    add = parser.add_argument
    # Optional only so that a missing one can be blamed on --ray, which may have taken it.
    add("input", nargs="?", metavar="IN", help="JSON Lines or a JSON array; - is standard input")
    add("output", nargs="?", metavar="OUT", help="gets a line for each request, in order")
    add("--lines", action="store_true", help="IN has a plain text on each line, as a .txt may")
    add("--system", metavar="TEXT", help="a system message, for requests that have none")
    add("--raw", action="store_true", help="continue prompts as they are, with no chat template")
    add("-q", "--quiet", action=Quiet, help="no progress, and no summary unless lines fail")
    add(
        "--ray",
        nargs="?",
        const=cluster.LOCAL,
        metavar="ADDRESS",
        help="run on Ray: a cluster at HOST:PORT or auto, or else a local instance",
    )
    add(
        "--workers",
        type=int,
        metavar="N",
        help="with --ray: copies of the model, each with --threads (default: as many as fit)",
    )
    texts = parser.add_argument_group("embedding and reranking")
    add_vector_flags(texts)
    texts.add_argument("--query", metavar="TEXT", help="a query, for requests that have none")
    texts.add_argument("--truncate", action="store_const", const=True, help="cut what is too long")
    add_model_flags(parser)
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    _check_usage(arguments)
    settings_from(arguments)  # wrong flags are refused before any file is opened
    resolve_options(options_from(arguments))
    recipe = functools.partial(recipe_for, arguments)
    with open_job(recipe, arguments.input, arguments.output, plain=arguments.lines) as job:
        if job.done and not arguments.quiet:
            say(f"{job.output.name} has {job.done} of {counted(job.total, 'record')} already")
        try:
            if job.done < job.total:
                _answer_the_rest(job, arguments)
        except KeyboardInterrupt:
            say(f"\nInterrupted{_how_far(job)}")
            return 130
        except ForerunError as error:
            if not job.done:
                raise
            raise ForerunError(f"{error}. Stopped{_how_far(job)}") from None
    if job.errors or not arguments.quiet:
        answers, errors = counted(job.done - job.errors, "answer"), counted(job.errors, "error")
        seed = f", seed {job.state.seed}" if job.recipe.use == "completion" else ""
        say(f"{answers} and {errors} in {job.output.name}{seed}")
    if job.first_error:
        say(f"The first error is for {' '.join(job.first_error.split())}")
    return 0


def _check_usage(arguments: argparse.Namespace) -> None:
    if arguments.ray is not None:
        cluster.check_address(arguments.ray)
    if not (arguments.input and arguments.output):
        raise SettingError("give IN and OUT, as in `forerun batch in.jsonl out.jsonl`")
    if arguments.raw and arguments.system is not None:
        raise SettingError("--system needs the chat template, which --raw turns off")
    if arguments.workers is not None:
        whole(1).check("--workers", arguments.workers)
        if arguments.ray is None:
            raise SettingError("--workers needs --ray; without it, one model uses every core")
    if arguments.ray is not None:
        cluster.require_ray()


def _answer_the_rest(job: BatchJob, arguments: argparse.Namespace) -> None:
    records: Generator[Record, None, None]
    with contextlib.ExitStack() as stack:
        if arguments.ray is None:
            answerer = open_answerer(job.recipe)
            notes = [f"note: {note}" for note in answerer.model.info.notes]
            records = answer_here(answerer, job.remaining)
        else:
            connection = cluster.connected(arguments.ray, arguments.workers, job.recipe.options)
            split = stack.enter_context(connection)
            from forerun._batch.on_ray import answer_on_ray

            each = counted(split.threads, "thread") + " and a GPU" * split.gpus
            notes = [f"Ray: {counted(split.workers, 'worker')} with {each} each"]
            records = answer_on_ray(
                job.recipe, job.files, job.remaining, split, _note_for(arguments)
            )
        stack.enter_context(contextlib.closing(records))
        for note in [] if arguments.quiet else notes:
            say(note)
        with job_progress("requests", job.done, job.total, arguments.progress) as advance:
            job.write(records, advance)


def _note_for(arguments: argparse.Namespace) -> Callable[[str], None]:
    return lambda text: None if arguments.quiet else say(f"note: {text}")


def _how_far(job: BatchJob) -> str:
    remedy = "; the same command goes on from there" if job.output.resumable else ""
    return f" after {job.done} of {counted(job.total, 'request')}{remedy}"
