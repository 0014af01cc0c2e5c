"""The layers above `_api` use a model only through public members and `runtime_of`."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def foreign_private_members(source):
    """The private names that the code reads from any object but `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) != "self"
    }


def test_nothing_outside_api_touches_a_private_member_of_a_model_or_tokenizer(tiny):
    members = {*dir(tiny), *dir(tiny.tokenizer)}
    assert foreign_private_members("self._model._runtime.info") & members == {"_runtime"}
    folders = "src", "benchmarks", "examples"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert files
    touched = {
        (str(path.relative_to(ROOT)), name)
        for path in files
        if not path.is_relative_to(ROOT / "src/forerun/_api")
        for name in foreign_private_members(path.read_text(encoding="utf-8")) & members
    }
    assert not touched
