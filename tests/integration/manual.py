"""The code blocks of the README and docs/. A word after a block's language says how it is tested.

(none)      runs, after the page's earlier blocks
signature   matches the function that it shows
excerpt     stands in a source file that the tests run
client      runs against a server, in test_serve_grammars.py
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    kind: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def run(self, names):
        exec(compile("\n" * self.line + self.code, self.page, "exec"), names)


def _blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^```(python|cpp) ?(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield Block(page, text.count("\n", 0, found.start()) + 1, *found.groups())


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]


def of_kind(kind):
    return [block for block in BLOCKS if block.kind == kind]
