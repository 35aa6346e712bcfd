"""This module has the building blocks of plain text: escaping, numbers and aligned rows."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import TextIO

_MOST_RANGES = 6
_NARROWEST = 40
_COPIED = re.compile(r"`[^`]*`|(?<=\S)\([^()]*\)|\[[^\[\]]*\]")
"""This matches code within a sentence, which a user may copy."""

Row = tuple[str, str]
"""A row is a label and its text, which may have several lines."""


def printable(value: object) -> str:
    """Return one line, with control characters spelled out so that a terminal cannot obey them."""
    text = str(value).replace("\t", "    ")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(value: object) -> str:
    """Return what `printable` would, but keep the line breaks."""
    lines = str(value).replace("\r\n", "\n").strip("\n").split("\n")
    return "\n".join(printable(line).rstrip() for line in lines)


def writable(text: str, stream: object) -> str:
    """Return a text with the characters that the stream's encoding lacks spelled out."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def width_of(stream: TextIO) -> int:
    """Return the columns of the terminal behind a stream, or 0 if it is no terminal."""
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns
    return 0


def wrapped(text: str, width: int) -> str:
    """Return a text with its long sentences broken between words to fit `width`.

    A line that does not end as a sentence does is code or a path, and stays whole. So does every
    line if the width is 0, as for a log, where one should be able to search for a sentence.
    """
    if width < _NARROWEST:
        return text
    return "\n".join(_wrapped_line(line, width) for line in text.split("\n"))


def _wrapped_line(line: str, width: int) -> str:
    if len(line) <= width or not line.endswith((".", ":")):
        return line
    glued = _COPIED.sub(lambda match: match[0].replace(" ", "\0"), line)
    lines = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")


def not_utf8(error: UnicodeDecodeError) -> str:
    """Return the clause that refuses a file in another encoding, and says how to repair it."""
    line = error.object.count(b"\n", 0, error.start) + 1
    byte = error.object[error.start]
    return f"it is not UTF-8 (line {line} has the byte {byte:#04x}). Save it as UTF-8"


def counted(count: float, noun: str) -> str:
    """Return a phrase such as "1 check" or "1,024 checks"."""
    return f"{number(count)} {noun}{'' if count == 1 else 's'}"


def number(value: object) -> str:
    """Return a number with commas, a float with six digits at most, and anything else as text."""
    if isinstance(value, float):
        return f"{value:,.6g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return printable(value)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def byte_size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def listed(items: Sequence[object], limit: int, total: int = 0) -> str:
    """Return the first `limit` items as text, with "and N more" for the rest of `total`."""
    shown = items[:limit]
    rest = max(total, len(items)) - len(shown)
    return ", ".join(map(printable, shown)) + (f" and {rest:,} more" if rest else "")


def ranks_named(ranks: Iterable[int]) -> str:
    """Return a phrase such as "ranks 0-5, 7", which stays short however many ranks there are."""
    ranks = sorted(ranks)
    # Along a run of consecutive ranks, a rank less its index stays the same.
    grouped = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in grouped]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    rest = sum(map(len, runs[_MOST_RANGES:]))
    shown = ", ".join(texts[:_MOST_RANGES]) + (f" and {rest} more" if rest else "")
    return f"ranks {shown}" if len(ranks) > 1 else f"rank {shown}"


def labelled(rows: Iterable[Row], width: int = 0) -> str:
    """Return rows with their texts lined up and `wrapped`. A row with no text is dropped."""
    kept = [(printable(label), printable_lines(text)) for label, text in rows if text]
    labels = max((len(label) for label, _ in kept), default=0)
    return "\n".join(
        f"  {'' if index else label:<{labels}}  {line}".rstrip()
        for label, text in kept
        for index, line in enumerate(wrapped(text, width - labels - 4).split("\n"))
    )


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Return one line for each row, with the columns numbered in `right` aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'>' if index in right else '<'}{width}" for index, width in enumerate(widths)]
    return [("  " + "  ".join(map(format, row, specs))).rstrip() for row in cells]


def paragraphs(*blocks: str) -> str:
    """Join the blocks that are not empty, with blank lines between them."""
    return "\n\n".join(block for block in blocks if block)
