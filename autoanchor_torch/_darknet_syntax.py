"""The `[section]` and `key=value` syntax of darknet's .cfg and .data files."""

from __future__ import annotations

import re
from typing import NamedTuple


class Option(NamedTuple):
    text: str  # everything after the "=", including whitespace and any comment
    start: int  # the index of `text` in the file's text
    line: int


class Section(NamedTuple):
    name: str
    line: int
    options: dict[str, Option]


def parse_sections(text: str) -> list[Section]:
    """Parse darknet's syntax, in which a key's first value is used. The first section is unnamed: it has no heading."""
    sections = [Section("", 0, {})]
    for number, match in enumerate(re.finditer(r"([^\r\n]*)(?:\r*\n|\r+|\Z)", text), 1):
        before, equals, value = match[1].partition("=")
        key = before.replace("\ufeff", "").strip()
        if key.startswith("["):
            sections.append(Section(key[1:].partition("]")[0].strip(), number, {}))
        elif equals and value.strip() and not key.startswith(("#", ";")):
            sections[-1].options.setdefault(key, Option(value, match.end(1) - len(value), number))
    return sections
