"""What answers a job's requests, by the kind of job."""

from collections.abc import Generator, Iterable

from forerun._batch.answering import Answerer, BaseAnswerer, Record
from forerun._batch.reading import Entry
from forerun._batch.requests import Recipe
from forerun._batch.retrieving import TextAnswerer


def open_answerer(recipe: Recipe) -> BaseAnswerer:
    return Answerer(recipe) if recipe.use == "completion" else TextAnswerer(recipe)


def answer_here(answerer: BaseAnswerer, entries: Iterable[Entry]) -> Generator[Record, None, None]:
    """The records in any order; and then it closes the model."""
    with answerer.model:
        yield from answerer.records(entries)
