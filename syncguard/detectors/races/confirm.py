"""Locates and confirms the race behind a replay with wrong values, or rejects it as noise."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.detectors.races import bisect, delays
from syncguard.detectors.races.bisect import RaceWindow
from syncguard.replay.operator_trace import Naming
from syncguard.replay.plan import NEVER, Plan, Trace, Work
from syncguard.replay.recorder import TraceRecorder
from syncguard.replay.replayer import Outcome, Replayer
from syncguard.replay.sketch import Values
from syncguard.replay.tolerance import FAINT, Noise

_TRIALS, _FAINT_TRIALS = 3, 8
"""A race must show in each of `_TRIALS` trials, or `_FAINT_TRIALS` if its effect is faint, and in
no control. Each trial costs two replays, and makes it less likely that noise passes.
"""
_SEPARATION = 4.0
"""A wrong value must be this many times as far from the right one as from its own repeat.

A control must be as much nearer to the right one. Noise gives about equal distances, and a larger
factor would lose races in noisy values.
"""
_SLIGHT = 1 / 16
"""A difference under this share of the one that is being located may be noise.

Attention's backward pass can agree in three replays and then differ slightly in every other one,
which would mislead the bisection.
"""
_MAX_SUSPECTS = 32
_HOST_KINDS = {
    Work.DOWNLOAD: "early-host-read",
    Work.GRAPH: "early-host-read",
    Work.UPLOAD: "early-host-write",
}


@dataclass(frozen=True)
class Race:
    """A `Race` holds a located and confirmed race, with the replays' values as evidence."""

    kind: str
    window: RaceWindow
    trace: Trace
    """This is the trace of a failing replay, with stacks."""
    reached: list[str]
    """These values were wrong in every failing trial and in no control."""
    right: Values
    wrong: Values
    control: Values
    trials: int
    memory_reused: bool
    """This says whether `record_stream` on the late operator's tensors fixes the race."""


class Diagnosis:
    """A `Diagnosis` repeats one wrong replay, bisects its plan, and tests the result with controls.

    Args:
        replayer: It runs the replays.
        noise: How much each value varies with no race.
        reference: The synchronized replay, whose values count as right.
        may_use_a_mode: Whether a replay may run under a dispatch mode, to name the operators.
    """

    def __init__(
        self, replayer: Replayer, noise: Noise, reference: Outcome, may_use_a_mode: bool
    ) -> None:
        self._replayer, self._noise, self._may_use_a_mode = replayer, noise, may_use_a_mode
        self._reference, self._synchronized = reference.values, reference.trace
        self._suspects: set[str] = set()
        self._asked: set[tuple[int, int]] = set()
        self._slight: dict[str, float] = {}
        self._slight_is_noise = False

    def repeats(self, plan: Plan, first: Outcome) -> bool:
        """Return whether some value goes wrong again, in the same way, under twice the delay."""
        again = self._replayer.replay(delays.stretched(plan, 2)).values
        once = self._noise.wrong(self._reference, first.values)
        twice = self._noise.wrong(self._reference, again)
        apart = first.values.distances(again)
        both = [name for name in once if name in twice]
        steady = [name for name in both if _SEPARATION * apart.get(name, 0.0) <= once[name]]
        steady.sort(key=lambda name: self._noise.tolerance(name) / once[name])
        self._suspects = set(steady[:_MAX_SUSPECTS])
        self._slight = {name: _SLIGHT * once[name] for name in self._suspects}
        if both and not self._suspects and plan.delays:
            self._noise.moved_with_delay(both, again)
        return bool(self._suspects)

    def locate(self, plan: Plan, first: Outcome, early_lines: Collection[Hashable]) -> Race | None:
        """Return the race behind a replay that went wrong, or None if none is confirmed.

        A recording has seen `early_lines` overtake other work, so they are tried first.
        """
        if plan.delays:
            plan = delays.stretched(plan, max(1, delays.LOCATING_S / max(plan.delays.values())))
        places = (launch.place for launch in self._synchronized.launches)
        overtakers = [index for index, place in enumerate(places) if place in early_lines]
        window = bisect.find_window(plan, first.trace.launches, self._fails, overtakers)
        if window is None or (kind := self._kind(window, first.trace)) is None:
            return None
        window = replace(window, failing=replace(window.failing, describe=True))
        if window.overtaker is not None:
            # The margin is doubled, since taking stacks slows the host.
            shortened = delays.shortened(window.failing, self._synchronized, 2)
            window = replace(window, failing=shortened)
        else:
            counting = replace(window.failing, line=NEVER)
            lines = self._replayer.replay(counting, compare=()).trace.lines
            race = self._tried(kind, bisect.narrow_to_line(window, len(lines), self._fails))
            if race is not None or plan.delays:  # with no delay, tracing lines may hide the race
                return race
        return self._tried(kind, window)

    def _wrong(self, values: Values) -> dict[str, float]:
        wrong = self._noise.wrong(self._reference, values)
        floors = self._slight if self._slight_is_noise else {}
        return {name: gap for name, gap in wrong.items() if gap > floors.get(name, 0.0)}

    def _fails(self, plan: Plan) -> bool:
        """Return whether a suspected value goes wrong under a plan.

        The delays are shortened the first time that a window is tried, and left whole after that.
        """
        if (plan.start, plan.end) not in self._asked:
            self._asked.add((plan.start, plan.end))
            plan = delays.shortened(plan, self._synchronized)
        if not (wrong := self._wrong_suspects(plan)):
            return False
        if any(distance > self._slight[name] for name, distance in wrong.items()):
            return True
        # This is a smaller race, which comes back, or noise too rare to have been measured.
        self._slight_is_noise = not all(self._wrong_suspects(plan) for _ in range(2))
        return not self._slight_is_noise

    def _wrong_suspects(self, plan: Plan) -> dict[str, float]:
        values = self._replayer.replay(plan, compare=self._suspects).values
        return {name: gap for name, gap in self._wrong(values).items() if name in self._suspects}

    def _kind(self, window: RaceWindow, trace: Trace) -> str | None:
        """Return the kind of race in a window, or None if its two ends could not have raced.

        Launches on one stream run in order, and the host can race with the GPU only through pinned
        memory. Any other difference came from a timing value or from uninitialized memory.
        """
        late = trace.launches[window.late]
        if window.overtaker is None:
            return _HOST_KINDS.get(late.work)
        if trace.launches[window.overtaker].stream != late.stream:
            return "stream-race"
        if self._replayer.method == "operators":  # one operator may read the host or fork a stream
            return _HOST_KINDS.get(late.work, "stream-race")
        return None

    def _tried(self, kind: str, window: RaceWindow) -> Race | None:
        """Test a window with repeated replays, and return the confirmed `Race` or None.

        Values that change under the placebo, a delay that cannot cause a race, are ruled out first.
        The failing plan and its control then take turns, so that no drift can pass for a fix.
        """
        if window.failing.delays:
            placebo = self._replayer.replay(window.placebo).values
            moved = self._wrong(placebo)
            self._noise.mark_time_dependent(list(moved), placebo)
            self._suspects -= moved.keys() | self._noise.time_dependent
        least: dict[str, float] | None = None
        for trials in range(1, _FAINT_TRIALS + 1):
            if not self._suspects:
                return None
            failing = self._replayer.replay(window.failing)
            control = self._replayer.replay(window.control).values
            wrong, still_wrong = self._wrong(failing.values), self._wrong(control)
            left = self._reference.distances(control)
            least = {
                name: distance
                for name, distance in wrong.items()
                if (least is None or name in least)
                and name not in still_wrong
                and distance > _SEPARATION * left.get(name, 0.0)
            }
            if self._suspects.isdisjoint(least):
                return None
            if trials >= _TRIALS and any(least.get(name, 0.0) > FAINT for name in self._suspects):
                break
        if len(failing.trace.launches) <= (window.overtaker or window.late):
            return None
        is_fixed = self._may_use_a_mode and self._name_operators(window, failing.trace)
        reused = is_fixed and kind == "stream-race"
        values = self._reference, failing.values, control
        return Race(kind, window, failing.trace, list(least or ()), *values, trials, reused)

    def _name_operators(self, window: RaceWindow, trace: Trace) -> bool:
        """Label a trace's launches with operators, and return whether `record_stream` is a fix."""
        outcome = self._replayer.replay(window.failing, partial(_RecordStream, late=window.late))
        last = window.overtaker or window.late
        ours, theirs = trace.launches[: last + 1], outcome.trace.launches[: last + 1]
        if [launch.place for launch in ours] != [launch.place for launch in theirs]:
            return False
        for launch, named in zip(ours, theirs, strict=True):
            launch.operation = named.operation
        if not self._suspects.isdisjoint(self._wrong(outcome.values)):
            return False
        # A dispatch mode slows the host, which can hide the race with no help from `record_stream`.
        control = self._replayer.replay(window.failing, Naming)
        return not self._suspects.isdisjoint(self._wrong(control.values))


class _RecordStream(Naming):
    """This mode tells the allocator that the late operator's tensors are in use on its stream."""

    def __init__(self, recorder: TraceRecorder, late: int) -> None:
        super().__init__(recorder)
        self._late = late

    def ran(self, operator: Any, arguments: Any, result: Any, launches: range) -> None:
        if self._late in launches:
            for tensor in torch_private.tensors_in(arguments, result):
                if tensor.is_cuda and tensor.layout == torch.strided:
                    tensor.record_stream(torch.cuda.current_stream())
