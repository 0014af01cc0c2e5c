"""Answers requests on Ray Data, with one model in each worker of an actor pool.

This process reads the input and writes the output, so the workers need neither. Ray Data holds a
dataset's input whole and keeps notes on every block, so a long job is a series of datasets.
"""

import contextlib
import dataclasses
import gc
import logging
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import ray
import ray.data

import forerun
from forerun import ForerunError, ModelError
from forerun._batch.answering import BaseAnswerer, Record
from forerun._batch.cluster import Split
from forerun._batch.fingerprints import Fingerprints, fingerprints
from forerun._batch.interrupts import ctrl_c_last
from forerun._batch.reading import Entry
from forerun._batch.reports import Report, Reports, report_of
from forerun._batch.requests import Recipe
from forerun._batch.retrieving import GROUP_TEXTS
from forerun._batch.workers import open_answerer
from forerun._extras import diverted_stderr
from forerun._formats.local_models import full_source
from forerun._formats.source import local_path
from forerun._settings.options import NO_HEAD, SOURCE_OPTIONS

_BLOCK_REQUESTS = 16
_DATASET_REQUESTS = 16384  # for each worker, so that loading the model again costs little
_DATASET_TEXTS = 65536  # likewise, to embed or rerank
_DATASET_CHARACTERS = 1 << 26
_MOST_STARTS = 5  # for each worker, with no block finished meanwhile
_SETTLING_SECONDS = 30

Outcome = tuple[list[Record], Report] | ForerunError


class Starts:
    """An actor that limits restarts. Ray would restart workers forever, even if work kills them."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    def allow(self) -> bool:
        self._count += 1
        return self._count <= self._most

    def reset(self) -> None:
        self._count = 0


class Worker:
    """Blocks and errors travel pickled, so that Ray changes nothing in them."""

    def __init__(self, recipe: Recipe, files: Fingerprints, version: str, starts: Any) -> None:
        self._answerer: BaseAnswerer | ForerunError
        try:
            if version != forerun.__version__:
                raise ForerunError(
                    f"a worker has Forerun {forerun.__version__}; install {version} everywhere"
                )
            if not ray.get(starts.allow.remote()):
                raise ForerunError(
                    "Ray's workers keep dying, perhaps for lack of memory; try fewer --workers or "
                    "a lower --cache-bytes"
                )
            if fingerprints(recipe) != files:
                raise ModelError(
                    f"a worker's {recipe.model}, or a file that goes with it, is not the same as "
                    "the one here"
                )
            self._answerer = open_answerer(recipe)
        except ForerunError as error:
            self._answerer = error

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"outcome": [pickle.dumps(self._answer(pickle.loads(b))) for b in batch["entries"]]}

    def _answer(self, entries: list[Entry]) -> Outcome:
        if isinstance(self._answerer, ForerunError):
            return self._answerer
        try:
            return sorted(self._answerer.records(entries)), report_of(self._answerer.model.info)
        except ForerunError as error:
            return error


def answer_on_ray(
    recipe: Recipe,
    files: Fingerprints,
    entries: Iterator[Entry],
    split: Split,
    note: Callable[[str], None],
) -> Generator[Record, None, None]:
    """Yields the records as they are finished, in any order. `note` gets each note once."""
    reports = Reports()
    _configure(split.workers)
    most_starts = ray.put(_MOST_STARTS * split.workers)
    # Ray warns, once in each process, about an actor whose arguments are in the object store, as an
    # actor pool's are. The warning does not apply here, so trigger it now with stderr diverted.
    with diverted_stderr():
        counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Starts)
        starts: Any = counter.remote(most_starts)
    options: dict[str, Any] = recipe.options | {"threads": split.threads, "progress": False}
    sources = options.keys() & SOURCE_OPTIONS
    options |= {key: _absolute(options[key]) for key in sources if options[key] != NO_HEAD}
    if isinstance(lora := options.get("lora"), dict):
        options["lora"] = {name: _absolute(source) for name, source in lora.items()}
    elif lora:
        options["lora"] = _absolute(lora)
    recipe = dataclasses.replace(recipe, model=_absolute(recipe.model), options=options)
    # A block ends only with its slowest request, so extra blocks are needed to keep a batch full.
    most_blocks = max(2, 2 * recipe.in_flight // _BLOCK_REQUESTS)
    sizes = _BLOCK_REQUESTS, _DATASET_REQUESTS
    if recipe.use != "completion":
        most_blocks, sizes = 2, (GROUP_TEXTS, _DATASET_TEXTS)
    while blocks := _next_blocks(entries, split.workers, *sizes):
        # The first worker to be ready should not take all of a short job.
        at_once = min(most_blocks, -(-len(blocks) // split.workers))
        pool = ray.data.ActorPoolStrategy(
            size=min(split.workers, len(blocks)),
            max_tasks_in_flight_per_actor=at_once,
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=True,
        )
        try:
            dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
                Worker,
                fn_constructor_args=(recipe, files, forerun.__version__, starts),
                batch_size=None,
                compute=pool,
                num_cpus=split.threads,
                num_gpus=split.gpus,
            )
            blocks.clear()
            with contextlib.closing(_outcomes(dataset)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, ForerunError):
                        raise outcome
                    starts.reset.remote()
                    records, report = outcome
                    for text in reports.new_notes(report):
                        note(text)
                    yield from records
        except ForerunError:
            raise
        except Exception as error:  # Ray raises all kinds, with a traceback in the message
            reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
            raise ForerunError(f"Ray failed: {reason}") from None


def _outcomes(dataset: ray.data.Dataset) -> Generator[Outcome, None, None]:
    """When it ends, so have Ray Data's threads.

    After Ctrl-C they run on for a moment, and one that calls Ray once that is shut down makes the
    process exit on the spot, with status 1.
    """
    earlier = set(threading.enumerate())
    # Without prefetching, a block is not held back until the next has come.
    batches: Any = iter(dataset.iter_batches(batch_size=None, prefetch_batches=0))
    try:
        for batch in batches:
            yield from map(pickle.loads, batch["outcome"])
    except BaseException as error:
        # An executor that was only just started stops when nothing refers to its iterator.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        with ctrl_c_last(defer=True):
            try:
                batches.close()
            finally:
                gc.collect()
                _join_all_but(earlier)


def _join_all_but(earlier: set[threading.Thread]) -> None:
    """One thread may start another meanwhile. A foreign one cannot be joined."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        others = set(threading.enumerate()) - earlier
        threads = [t for t in others if type(t) is not threading._DummyThread and t.is_alive()]
        if not threads:
            return
        threads[0].join(left)


def _next_blocks(
    entries: Iterator[Entry], workers: int, in_block: int, for_each: int
) -> list[dict[str, bytes]]:
    taken, characters = [], 0
    for entry in entries:
        taken.append(entry)
        characters += len(entry.text)
        if len(taken) == workers * for_each or characters >= _DATASET_CHARACTERS:
            break
    size = max(1, min(in_block, len(taken) // workers))
    return [{"entries": pickle.dumps(taken[at : at + size])} for at in range(0, len(taken), size)]


def _absolute(source: str) -> str:
    """Workers have another working directory, and perhaps no model that a short name fits."""
    path = local_path(source)
    return str(path.absolute()) if path else full_source(source)


def _configure(workers: int) -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # long answers may take any time
    context.max_consecutive_actor_init_deaths = _MOST_STARTS * workers
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # its log file stays
            handler.setLevel(logging.CRITICAL)
