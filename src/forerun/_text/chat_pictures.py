"""Takes a chat's pictures through its template, and finds their rows among the prompt's ids."""

import itertools
import secrets
from collections.abc import Callable

from forerun._cache.prompt import PlacedPicture
from forerun._errors import ModelError, SettingError
from forerun._text.messages import Message
from forerun._text.picture_marks import PictureMarks
from forerun._text.picture_parts import picture_of
from forerun._text.room import Room
from forerun._text.template_probe import TemplateProbe
from forerun._text.vocabulary import Vocabulary


class ChatPictures:
    """A picture goes to the template as a part, if that then writes a marker for it.

    In a role where the template would drop or refuse the part, its mark goes through as text.
    """

    def __init__(self, marks: PictureMarks, vocabulary: Vocabulary, room: Room | None) -> None:
        if not (vision := vocabulary.vision):
            raise SettingError(
                f"{marks.names[0]} cannot be read, since this model has no picture encoder loaded; "
                "use a vision model, with its mmproj file if it is a GGUF (`forerun download` "
                'fetches it; mmproj or --mmproj names one), and backend="native" (--backend native)'
            )
        self._marks, self._vocabulary, self._vision = marks, vocabulary, vision
        self._pictures = list(map(picture_of, marks.parts, marks.names))
        self._layouts = [vision.layout(*picture.size) for picture in self._pictures]
        self._rows = [layout.text.count(vision.markers.row) for layout in self._layouts]
        if room and sum(self._rows) > max(room.tokens, room.counted[1]):
            raise room.picture_refusal(len(self._rows), sum(self._rows))
        # Stands before a mark that took a marker's place, and so has the template's text around it.
        self._written = "W" + secrets.token_hex(12)

    def render(
        self, messages: list[Message], probe: TemplateProbe, render: Callable[[list[Message]], str]
    ) -> str:
        """The template's text, with marks in it."""
        marks, marker = self._marks, self._vision.markers.picture
        parted, numbers = [], list[int]()
        for message in messages:
            content = message["content"]
            own = marks.numbers(content) if isinstance(content, str) else []
            if own and probe.writes_pictures(message["role"], marker):
                message = message | {"content": marks.as_parts(content, _picture_part)}
                numbers += own
            parted.append(message)
        first, *others = render(parted).split(marker) if numbers else [""]
        if not numbers or len(others) != len(numbers):
            return render(messages)
        pairs = zip(numbers, others, strict=True)
        return first + "".join(self._written + marks.mark(n) + after for n, after in pairs)

    def without(self, text: str) -> str:
        return self._marks.replaced(text.replace(self._written, ""), lambda number: "")

    def expanded(self, text: str, probe: TemplateProbe) -> str:
        """With each picture's tokens in place of its mark."""
        marks = self._marks
        if not (numbers := marks.numbers(text)):
            return text
        before, after = probe.around_picture(self._vision.markers.picture)
        for number in set(numbers):
            mark, own = marks.mark(number), self._layouts[number].text
            own = own.replace(self._vision.markers.row, self._vocabulary.picture_row)
            text = text.replace(self._written + mark, own).replace(mark, before + own + after)
        return text

    def placed(self, text: str, ids: list[int]) -> list[PlacedPicture]:
        """`ids` are those of the text once it is expanded. Their rows get the family's token."""
        numbers, markers = self._marks.numbers(text), self._vision.markers
        if lost := {*range(len(self._pictures))} - {*numbers}:
            raise SettingError(
                f"the model's chat template leaves out {self._marks.names[min(lost)]}; "
                "put it in a user's message"
            )
        row = self._vocabulary.tokenizer.token_to_id(self._vocabulary.picture_row)
        slots = [slot for slot, token in enumerate(ids) if token == row]
        if len(slots) != (expected := sum(self._rows[number] for number in numbers)):
            raise ModelError(
                f"the prompt has {len(slots)} of the token {markers.row} where its pictures have "
                f"{expected}; the tokenizer or the chat template may be another model's"
            )
        if markers.row_id is not None:
            for slot in slots:
                ids[slot] = markers.row_id
        left = iter(slots)
        return [
            PlacedPicture(
                self._pictures[number],
                _runs(list(itertools.islice(left, self._rows[number]))),
                self._layouts[number].grid,
                self._vision.bidirectional,
            )
            for number in numbers
        ]


def _picture_part(number: int) -> dict[str, str]:
    return {"type": "image"}


def _runs(slots: list[int]) -> tuple[range, ...]:
    groups = itertools.groupby(enumerate(slots), lambda pair: pair[1] - pair[0])
    runs = ([slot for _, slot in group] for _, group in groups)
    return tuple(range(run[0], run[-1] + 1) for run in runs)
