"""This module lays out the picture of a race, with one lane for the host and one for each stream.

The picture shows order, not measured time. The late operation was queued first and ends
last; the wait that is missing would run from its end to the start of the other one.
"""

from __future__ import annotations

from dataclasses import dataclass

from syncguard.findings import Site
from syncguard.reporting.paths import short_path
from syncguard.reporting.text import printable

WIDTH = 600
LANE_HEIGHT = 72
BOX_WIDTH = 168
BOX_HEIGHT = 40

_HOST = "host"
_LATE_X = 404  # all coordinates are in the pixels of the SVG's view box
_OVERTAKER_X = 222
_QUEUED_X = (136, 176)
_BOX_CHARS = 23
_LANE_CHARS = 16


@dataclass(frozen=True)
class DiagramLane:
    """A `DiagramLane` is one row of the picture, for the host or for a stream."""

    name: str
    top: int


@dataclass(frozen=True)
class Box:
    """A `Box` shows one side of the race.

    `x` is its left edge, `y` the middle of its lane, and `queued_x` where the host queued it.
    """

    number: int
    title: str
    place: str
    x: int
    y: int
    queued_x: int
    on_host: bool


@dataclass(frozen=True)
class Picture:
    """A `Picture` holds the coordinates that the template draws."""

    lanes: list[DiagramLane]
    late: Box
    overtaker: Box
    wait_y: int
    """The missing wait is drawn at this height, along the border between two lanes."""
    height: int


def picture(late: Site, overtaker: Site) -> Picture:
    """Lay out the race between an operation that finished late and the one that overtook it."""
    names = [_HOST]
    operations = []
    for index, (site, x) in enumerate(((late, _LATE_X), (overtaker, _OVERTAKER_X))):
        on_host = site.lane == _HOST
        if not on_host:
            names.append(site.lane or "a stream")
        row = 0 if on_host else len(names) - 1
        title = f"{site.role}: {site.operation}" if site.operation else site.role
        name = short_path(site.file).rpartition("/")[2]
        operations.append(
            Box(
                number=index + 1,
                title=_fit(f"{index + 1} {title}", _BOX_CHARS),
                place=f"{_fit(name, _BOX_CHARS - 5)}:{site.line}" if site.line else "",
                x=x,
                y=row * LANE_HEIGHT + LANE_HEIGHT // 2,
                queued_x=_QUEUED_X[index],
                on_host=on_host,
            )
        )
    first, second = operations
    towards = -1 if second.y < first.y else 1
    lanes = [
        DiagramLane(_fit(name, _LANE_CHARS), row * LANE_HEIGHT) for row, name in enumerate(names)
    ]
    wait_y = first.y + towards * LANE_HEIGHT // 2
    return Picture(lanes, first, second, wait_y, len(lanes) * LANE_HEIGHT)


def _fit(text: str, chars: int) -> str:
    """Return a text cut to this many characters."""
    text = printable(text)
    return text if len(text) <= chars else text[: chars - 1] + "\u2026"
