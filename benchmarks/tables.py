"""Turn the figures of a section into Markdown tables, and put those into a page."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.workers import Figures

Result = Mapping[str, Any]
"""This is what a run keeps of one section: its `machine`, and the figures of its `cases`."""


@dataclass(frozen=True)
class Target:
    """A `Target` is a cell of a table that passes or misses, and so decides the exit status."""

    text: str
    is_met: bool
    needs_gpu: bool = False
    """If this is true, a run on a CPU shows the figure and does not judge it."""

    @classmethod
    def unless(
        cls, flaws: Sequence[str], text: str, is_met: bool, needs_gpu: bool = False
    ) -> Target:
        """Return a target that any flaw in its measurement makes a miss, and that names them."""
        return cls(", but ".join([text, *flaws]), is_met and not flaws, needs_gpu)


@dataclass(frozen=True)
class Table:
    """A `Table` has a row for each case, whose name goes under the first heading."""

    headings: Sequence[str]
    cells: Callable[[str, Figures], Sequence[str | Target]]
    """This returns a case's other cells from its name and its figures."""
    includes: Callable[[str], bool] = bool
    """This tells from its name whether a case belongs in the table. By default all do."""

    def rows(self, result: Result) -> Iterator[list[str | Target]]:
        """Yield the rows. A case that failed has missed its targets."""
        is_on_gpu = result["machine"]["device"] == "cuda"
        for name, figures in result["cases"].items():
            if not self.includes(name):
                continue
            if "failure" in figures:
                blanks = [""] * (len(self.headings) - 2)
                yield [name, Target(figures["failure"], False), *blanks]
            else:
                cells = self.cells(name, figures)
                yield [name, *(cell if is_on_gpu else _on_a_cpu(cell) for cell in cells)]


def _on_a_cpu(cell: str | Target) -> str | Target:
    return cell.text if isinstance(cell, Target) and cell.needs_gpu else cell


def misses(tables: Sequence[Table], result: Result) -> list[str]:
    """Return a line for each target that was missed."""
    return [
        f"{row[0]}: {heading}: {cell.text}"
        for table in tables
        for row in table.rows(result)
        for heading, cell in zip(table.headings, row, strict=True)
        if isinstance(cell, Target) and not cell.is_met
    ]


def render(tables: Sequence[Table], result: Result) -> str:
    """Return the tables, followed by the hardware and the versions that they were measured on."""
    blocks = []
    for table in tables:
        rule = "|---" + "|--:" * (len(table.headings) - 1) + "|"
        blocks.append("\n".join([_line(table.headings), rule, *map(_line, table.rows(result))]))
    machine = result["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return "\n\n".join([*blocks, f"Measured on {machine['hardware']}, with {versions}."])


def _line(cells: Sequence[str | Target]) -> str:
    return "| " + " | ".join(_text(cell).replace("|", "\\|") for cell in cells) + " |"


def _text(cell: str | Target) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell.text}: {'pass' if cell.is_met else '**miss**'}"


def with_section(page: str, section: str, text: str) -> str:
    """Return the page with this text between the section's markers, which are added if need be."""
    begin, end = f"<!-- begin {section} -->", f"<!-- end {section} -->"
    block = f"{begin}\n\n{text}\n\n{end}"
    if begin not in page and end not in page:
        return f"{page}\n## {section}\n\n{block}\n".lstrip("\n")
    before, _, rest = page.partition(begin)
    _, has_end, after = rest.partition(end)
    if not has_end:
        raise ValueError(f"it needs {begin} and then {end}")
    return before + block + after
