"""Bisects a failing plan down to the late launch and the launch or host code that overtook it.

The end of the window is found first. The earliest end that still fails is the first thing to
overtake, so a wait just before it is a whole fix. Then the latest start that still fails is the
launch that was late. `fails` runs a replay; nothing here knows about CUDA.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from syncguard.detectors.races.delays import RUNS_BESIDE_HOST
from syncguard.replay.plan import Launch, Plan

Fails = Callable[[Plan], bool]


@dataclass(frozen=True)
class RaceWindow:
    """A `RaceWindow` holds a race's late launch, and the smallest plan that reproduces the race.

    That plan ends at the launch or host code that overtook the late launch.
    """

    late: int
    failing: Plan

    @property
    def overtaker(self) -> int | None:
        """Return the index of the launch that overtook the late one, or None if host code did."""
        return self.failing.end // 2 if self.failing.end % 2 else None

    @property
    def control(self) -> Plan:
        """Return the failing plan with its sync just before the overtaker, not just after it."""
        if self.failing.line:
            return replace(self.failing, line=self.failing.line - 1)
        return replace(self.failing, end=self.failing.end - 1, line=None)

    @property
    def placebo(self) -> Plan:
        """Return a plan that delays the late launch's stream just after that launch.

        A time-dependent value sees as much delay as in the failing plan, but nothing can race.
        """
        idle_s = 1.5 * self.failing.delays[self.late]
        return replace(self.failing, delays={}, start=self.late + 1, idle_s=idle_s)


def first_true(low: int, high: int, holds: Callable[[int], bool], guess: int | None = None) -> int:
    """Return the first number above `low` for which `holds` is true.

    It is taken to be false at `low` and true at `high`, and is asked about neither.

    A replay can mislead: a delay runs out while the host stalls, or noise has an outlier. One wrong
    answer always ends up beside the result, so the two there get the best of three. A `guess` has
    evidence of its own, so it is taken as soon as one answer on each side agrees with it.
    """
    answers: dict[int, bool] = {}
    if guess is not None and low + 1 < guess < high:
        answers = {number: holds(number) for number in (guess - 1, guess)}
        if answers[guess] and not answers[guess - 1]:
            return guess
    found = _bisect(low, high, holds, answers)
    for beside in (found - 1, found):
        if beside in answers and all(holds(beside) != answers[beside] for _ in range(2)):
            answers[beside] = not answers[beside]
            return _bisect(low, high, holds, answers)
    return found


def _bisect(low: int, high: int, holds: Callable[[int], bool], answers: dict[int, bool]) -> int:
    while high - low > 1:
        middle = (low + high) // 2
        if middle not in answers:
            answers[middle] = holds(middle)
        low, high = (low, middle) if answers[middle] else (middle, high)
    return high


def find_window(
    plan: Plan, launches: Sequence[Launch], fails: Fails, overtakers: Collection[int] = ()
) -> RaceWindow | None:
    """Bisect a failing plan, and return the smallest window that still fails, or None.

    `overtakers` has the indices of launches that a recording saw overtake other work. The earliest
    of them inside the plan is tried first.
    """
    plan = replace(plan, start=min(plan.delays, default=0))
    guess = min((2 * index + 1 for index in overtakers if index > plan.start), default=None)
    last = 2 * len(launches)
    end = first_true(2 * plan.start, last, lambda end: fails(replace(plan, end=end)), guess)
    plan = replace(plan, end=end, delays={i: s for i, s in plan.delays.items() if 2 * i < end})
    if end == last and not (fails(plan) or fails(plan)):
        return None  # the difference has gone, so it was noise
    earlier = launches[: end // 2]
    overtaking = launches[end // 2].stream if end % 2 else None
    if not plan.delays:
        return _without_delay(plan, earlier, overtaking)
    if min(plan.delays) >= len(earlier):
        return None
    window = _latest_start(plan, earlier, earlier[min(plan.delays)].stream, fails)
    # A stream that waits for the delayed one is late too, and may be the one that is overtaken.
    others = {launch.stream for launch in earlier[window.late :]}
    for stream in sorted(others - {earlier[window.late].stream, overtaking}):
        later = [i for i in range(window.late, len(earlier)) if earlier[i].stream == stream]
        if later:
            moved = replace(plan, start=later[0], delays={later[0]: max(plan.delays.values())})
            if fails(moved):
                window = _latest_start(moved, earlier, stream, fails)
    return window


def _latest_start(plan: Plan, earlier: Sequence[Launch], stream: int, fails: Fails) -> RaceWindow:
    """Return the window that starts at the last launch of a stream whose delay still fails."""
    first, longest = min(plan.delays), max(plan.delays.values())
    candidates = [i for i in range(first, len(earlier)) if earlier[i].stream == stream]

    def starting_at(choice: int) -> Plan:
        start = candidates[choice]
        later = {index: seconds for index, seconds in plan.delays.items() if index > start}
        return replace(plan, start=start, delays={start: longest, **later})

    choice = first_true(0, len(candidates), lambda choice: not fails(starting_at(choice))) - 1
    return RaceWindow(candidates[choice], starting_at(choice))


def _without_delay(
    plan: Plan, earlier: Sequence[Launch], overtaking: int | None
) -> RaceWindow | None:
    """Return the window of a race that needs no delay.

    Moving the start would drain the backlog that the race needs, so this takes the last launch that
    the overtaker could have passed.
    """
    for index in reversed(range(len(earlier))):
        launch = earlier[index]
        if launch.work in RUNS_BESIDE_HOST if overtaking is None else launch.stream != overtaking:
            return RaceWindow(index, plan)
    return None


def narrow_to_line(window: RaceWindow, lines: int, fails: Fails) -> RaceWindow:
    """Return the window that ends at the first line of host code after which a sync is too late."""
    line = first_true(-1, lines, lambda line: fails(replace(window.failing, line=line)))
    return replace(window, failing=replace(window.failing, line=line))
