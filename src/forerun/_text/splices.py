"""Carries text past a chat template: a placeholder goes in, and is replaced in what comes out."""

import re
import secrets

# A random string that no input will contain. Having only letters and digits, it survives JSON.
_NONCE = "Y" + secrets.token_hex(12)
END = f"{_NONCE}eY"  # marks where a prompt is to be cut


class Splices:
    def __init__(self) -> None:
        self._texts: list[tuple[str, str]] = []

    def here(self, text: str) -> str:
        """A placeholder for text that the template can neither change nor find empty."""
        return self.before("", text)

    def before(self, anchor: str, text: str) -> str:
        """A placeholder that puts the text before the last `anchor` that precedes it.

        If the template writes the placeholder again, it stands for nothing there.
        """
        self._texts.append((anchor, self.fill(text)))
        return f"{_NONCE}{len(self._texts) - 1}Y"

    def fill(self, rendered: str) -> str:
        if not self._texts:
            return rendered
        pieces = re.split(rf"{_NONCE}(\d+)Y", rendered)
        unused = {str(number): entry for number, entry in enumerate(self._texts)}
        for at in range(1, len(pieces), 2):
            anchor, text = unused.pop(pieces[at], ("", ""))
            before, found, after = pieces[at - 1].rpartition(anchor) if anchor else ("", "", "")
            if found:
                pieces[at - 1], text = before, text + found + after
            pieces[at] = text
        return "".join(pieces)
