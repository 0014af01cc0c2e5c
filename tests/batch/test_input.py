"""Files as people save them, cut into requests."""

import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import ForerunError, SettingError
from forerun._batch import splitting
from forerun._batch.reading import open_input
from forerun._batch.requests import parse

A, B = {"id": "a", "prompt": 'é 😀 "}] \\ \u2028'}, {"id": "b", "messages": [{"role": "user"}]}
ONE, TWO = (json.dumps(request, ensure_ascii=False) for request in (A, B))


@pytest.fixture
def read(tmp_path):
    """Each request's line, with its keys or else its error."""

    def parsed(entry):
        try:
            return parse(entry)
        except SettingError as error:
            return str(error)

    def read(data):
        (tmp_path / "in").write_bytes(data.encode() if isinstance(data, str) else data)
        with open_input(str(tmp_path / "in")) as source:
            return [(entry.line, parsed(entry)) for entry in source.entries()]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"{ONE}\n{TWO}\n", (1, 2)),
        (f"\n  {ONE} \n\n \t\n{TWO}", (2, 5)),
        (f"{ONE},\n\ufeff{TWO}\n\x1a", (1, 2)),
        (f"[{ONE},{TWO}]", (1, 1)),
        (f"\n[{ONE},\n {TWO},\n]\n", (2, 3)),
        (f"[{ONE}]\n[{TWO}]\n", (1, 2)),
        (json.dumps([A, B], indent=2), (2, 6)),
        (json.dumps(A, indent=2) + "\n" + json.dumps(B, indent="\t"), (1, 5)),
    ],
    ids=["plain", "blanks", "joined", "array", "loose array", "two arrays", "spread array", "jq"],
)
def test_layouts_and_their_line_numbers(read, text, lines, encoding, end):
    assert read(text.replace("\n", end).encode(encoding)) == list(zip(lines, (A, B), strict=True))


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        (b'{"prompt": "never closed', "Unterminated"),
        (b'{"prompt": [{"a": 1', "not valid JSON"),
        (b"{", "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b"[oops", "not valid JSON"),
        (b'"text"', "not a JSON object"),
        (b"# a note", "comment"),
        (b'{"prompt": "a",}', "comma"),
        (b'{"prompt": "a"} {"prompt": "b"}', "Extra data"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"id": NaN}', "the id"),
        (b'{"prompt": ' + b"[" * 5000, "nested"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "number"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_harms_no_other(read, bad, word):
    first, one, second, two = read(b"\n".join([bad, ONE.encode(), bad, TWO.encode()]))
    assert (one, two, first[0], second[0]) == ((2, A), (4, B), 1, 3)
    assert word in first[1] and word in second[1]


def test_lines_that_start_like_an_array(read):
    found = read(f"[1, 2]\n[]\noops\n{ONE}")
    assert [line for line, _ in found] == [1, 2, 3, 4] and found[-1] == (4, A)


def test_a_bad_element_harms_no_other(read):
    found = read(f'[\n{ONE},\n{{oops: 1}},\n42, "a, b]",\n{TWO}, null]')
    assert [line for line, _ in found] == [2, 3, 4, 4, 5, 5]
    assert [item for _, item in found if not isinstance(item, str)] == [A, B]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (f'[\n{ONE},\n{{"prompt": "cut', "starts on line 3"),
        (f'[\n{ONE},\n{{"prompt": "a",\n{TWO}\n]', "from line 3"),
        (f"[{ONE}]\n\nmore", "line 3 goes on after"),
        (gzip.compress(b"{}", mtime=0), "gzip"),
        (ONE.encode("utf-16")[:-1], "cut short"),
    ],
)
def test_a_file_that_cannot_be_cut_is_refused(read, data, words):
    with pytest.raises(ForerunError, match=words):
        read(data)


def test_an_endless_line_is_not_held(read):
    (_, error), after = read('{"prompt": "' + "a" * (splitting.LONGEST + 99) + '"}\n' + ONE)
    assert "over 16,777,216 characters" in error and after == (2, A)


def test_a_request_without_an_id_gets_its_number(read):
    found = read('\n{"id": 0}\n\n{}\n{"id": null}')
    assert found == [(2, {"id": 0}), (4, {"id": 2}), (5, {"id": 3})]


TEXT = st.text('ab"\\[]{},\n é')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


class Trickle(io.StringIO):
    """After the first read, which shows the layout, gives only a few characters at a time."""

    most = reads = 0

    def read(self, size):
        self.reads += 1
        return super().read(size if self.reads == 1 else self.most)


@settings(max_examples=150)
@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_any_array_is_cut_rightly_wherever_its_blocks_end(values, indent, most):
    file = Trickle(json.dumps(values, indent=indent))
    file.most = most
    assert [json.loads(piece.text) for piece in splitting.split(file)] == values


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_only_the_start_is_read_for_the_first_request(layout):
    file = io.StringIO(layout.format((",\n" if layout == "{}" else ",").join([ONE] * 100_000)))
    assert next(splitting.split(file)) == (1, ONE)
    assert file.tell() < len(file.getvalue()) / 20
