"""Text files that go to the model with a message."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from forerun._cli.inputs import read_text_file, shown_name
from forerun._cli.terminal import say
from forerun._settings.structure import without_lone_surrogates

MOST_BYTES = 2**26  # many times what the longest context of any model holds


class Attachment(NamedTuple):
    name: str  # as the user gave it
    text: str

    def framed(self) -> str:
        """Its name, then a Markdown code block whose fence nothing in the text can close."""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("```+", self.text))])
        return f"{self.name}:\n{fence}\n{self.text}\n{fence}"


def read_attachment(file: str, name: str | None = None) -> Attachment:
    """The newline that ends the last line is dropped."""
    name = without_lone_surrogates(name or shown_name(file))
    text = read_text_file(file, MOST_BYTES).removesuffix("\n")
    if not text.strip():
        say(f"note: {name} is empty")
    return Attachment(name, text)


def message_with(attachments: Iterable[Attachment], *texts: str, framed: bool = True) -> str:
    """The files come first, so that another question about them finds them in the cache."""
    files = (file.framed() if framed else file.text for file in attachments)
    return "\n\n".join(filter(None, [*files, *texts]))
