"""Finds what a `$ref` points to, within its own schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "https://schema.invalid/"


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._bases: dict[int, str] = {}  # for each subschema, what its references are relative to
        self._named: dict[str, Any] = {_ROOT: root}
        id_key = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        waiting: list[tuple[Any, str]] = [(root, _ROOT)]
        while waiting:
            value, base = waiting.pop()
            if isinstance(value, dict):
                if isinstance(own := value.get(id_key), str):
                    base, anchor = _joined(base, own)
                    self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
                if isinstance(anchor := value.get("$anchor", 0), str):
                    self._named[f"{base}#{anchor}"] = value
                self._bases[id(value)] = base
                value = list(value.values())
            waiting += [(item, base) for item in value if isinstance(item, dict | list)]

    def target(self, schema: dict[str, Any]) -> Any:
        """What the schema's `$ref` points to, or None."""
        address, fragment = _joined(self._bases.get(id(schema), _ROOT), schema["$ref"])
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{address}#{fragment}")
        found = self._named.get(address)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            if not isinstance(found, dict):
                return None
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found


def _joined(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin would lose a base such as urn:x
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address, fragment
