"""Decides which proven races to report, and when, so that each bug gives one finding."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from syncguard.base import stacks
from syncguard.cuda.driver_calls import Kind
from syncguard.detectors.recordings import messages
from syncguard.detectors.recordings.stretches import OPENING, WINDOW
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.detectors.recordings.touches import Suspect
from syncguard.detectors.recordings.window import Iteration, Window
from syncguard.findings import RACE_KINDS, Finding, Frame

_MOST_SUSPECTS = 200
_STEPS_FOR_A_LINE = 3

_Line = tuple[str, int]
_Pair = tuple[_Line, _Line]


class Verdict(NamedTuple):
    """A verdict is a race that a recording has proven, with the iteration in which it happened."""

    finding: Finding
    iteration: Iteration
    is_in_reach: bool = False
    """The step's replays may find this race too, or one that it merely follows from."""
    lacks_line: bool = False
    """The recording shows that an upload's source changed, but not which line wrote to it."""


class Verdicts:
    """`Verdicts` holds a proven race back while a replay may find it with more evidence."""

    def __init__(self) -> None:
        self._unconfirmed: dict[_Pair, bool] = {}
        """This maps each suspected pair of lines to whether it has always lain within one step."""
        self._settled: set[_Pair] = set()
        self._held: list[tuple[Verdict, int, int]] = []
        """These verdicts await reporting. Each comes with the loop's counts of steps and of checks
        at the time when it was found.
        """
        self._reported: set[Hashable] = set()

    @property
    def wants_host_lines(self) -> bool:
        return any(verdict.lacks_line for verdict, _, _ in self._held)

    @property
    def unconfirmed(self) -> list[str]:
        """Return the locations of each suspected pair of lines that is still unconfirmed."""
        pairs = (each for each in self._unconfirmed if each not in self._settled)
        names = ([stacks.location(Frame(*line, "")) for line in pair] for pair in pairs)
        return list(dict.fromkeys(" and ".join(sorted(set(each))) for each in names))

    def clear(self, harmless_lines: Collection[Hashable]) -> None:
        """Dismiss unconfirmed pairs of lines whose first line a replay delayed to no effect.

        Only pairs that have always lain within one step are dismissed.
        """
        self._settled |= {
            pair
            for pair, in_step in self._unconfirmed.items()
            if in_step and pair[0] in harmless_lines
        }

    def add(
        self, suspects: list[Suspect], timeline: Timeline, window: Window
    ) -> tuple[set[Hashable], set[Hashable]]:
        """Queue a verdict for each proven suspect, and remember the unconfirmed suspects.

        Returns:
            The step's lines whose work may be late, and those that are proven to overtake it.
        """
        iterations = {each.serial: each for each in window.iterations}
        batches = {serial: each.fields for serial, each in iterations.items()}
        entries, late_lines, early_lines = timeline.entries, set[Hashable](), set[Hashable]()
        distinct: dict[Hashable, Suspect] = {}
        for each in suspects:
            key = (entries[each.late].stack, entries[each.early].stack, each.is_proven)
            distinct.setdefault(key, each)
        for suspect in sorted(distinct.values(), key=lambda s: not s.is_proven)[:_MOST_SUSPECTS]:
            late, early = (_line(timeline, index) for index in (suspect.late, suspect.early))
            if timeline.is_in_step(suspect.late):
                late_lines.add(late)
            serial = timeline.latest_step(suspect.early)
            if not suspect.is_proven:
                was_in_step = self._unconfirmed.get((late, early), True)
                self._unconfirmed[late, early] = was_in_step and _is_in_one_step(suspect, timeline)
                continue
            self._settled.add((late, early))
            if _is_in_one_step(suspect, timeline):
                early_lines.add(early)
            if iterations and (serial in iterations or not serial):  # or it is another guard's
                finding = messages.finding_for(suspect, timeline, batches)
                iteration = iterations.get(serial, window.iterations[0])
                lacks_line = entries[suspect.early].kind == Kind.SOURCE_CHANGED
                is_in_reach = finding.kind in RACE_KINDS and _is_in_reach(suspect, timeline)
                self.hold(Verdict(finding, iteration, is_in_reach, lacks_line))
        return late_lines, early_lines

    def hold(self, verdict: Verdict) -> None:
        loop, known = verdict.iteration.loop, (verdict.finding.sites, verdict.lacks_line)
        if not any((each.finding.sites, each.lacks_line) == known for each, _, _ in self._held):
            self._held.append((verdict, loop.schedule.steps, loop.checks))

    def release(self, everything: bool = False) -> list[Verdict]:
        """Remove and return the verdicts that are due to be reported, one for each bug.

        A verdict that lacks the line of the CPU's write is dropped for one that has that line, even
        if the latter is not yet due.
        """
        if not self._held:
            return []
        released, held, self._held = [], self._held, []
        located = set[Hashable]()
        for verdict, steps, checks in sorted(held, key=lambda each: each[0].lacks_line):
            loop, finding = verdict.iteration.loop, verdict.finding
            keys = {(finding.kind, site.role, site.file, site.line) for site in finding.sites}
            if keys & self._reported or (verdict.is_in_reach and loop.has_race):
                continue
            if not verdict.lacks_line:
                located |= keys
            elif keys & located:
                continue
            waited = loop.schedule.steps - steps
            awaits_check = verdict.is_in_reach and steps < OPENING and loop.checks == checks
            patience = WINDOW if awaits_check else _STEPS_FOR_A_LINE * verdict.lacks_line
            if waited < patience and not everything:
                self._held.append((verdict, steps, checks))
            else:
                self._reported |= keys
                released.append(verdict)
        return released


def _line(timeline: Timeline, index: int) -> _Line:
    frame = stacks.innermost(timeline.stack(index))
    return (frame.file, frame.line) if frame else ("", 0)


def _is_in_one_step(suspect: Suspect, timeline: Timeline) -> bool:
    ends = (suspect.late, suspect.early)
    return all(map(timeline.is_in_step, ends)) and len(set(map(timeline.latest_step, ends))) == 1


def _is_in_reach(suspect: Suspect, timeline: Timeline) -> bool:
    if suspect.kind != "stream-race":
        return timeline.is_in_step(suspect.late)
    streams = {timeline.entries[index].stream for index in (suspect.late, suspect.early)}
    return streams <= timeline.streams_in_steps
