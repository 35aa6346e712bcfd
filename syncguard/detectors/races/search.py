"""Searches one step for a race: a few replays look for wrong values, and more locate the cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from syncguard.detectors.races import delays, messages
from syncguard.detectors.races.confirm import Diagnosis
from syncguard.findings import Finding
from syncguard.replay.operator_trace import Naming, replay_under_a_mode
from syncguard.replay.plan import NORMAL, SYNCHRONIZED, Plan, Trace, Workaround
from syncguard.replay.replayer import Outcome, Replayer
from syncguard.replay.tolerance import Noise
from syncguard.runtime.results import Hints

_NOISE_REPLAYS = 2
"""This many extra synchronized replays measure the noise. With the reference replay, they give
three pairs to compare.
"""
_MAX_DIAGNOSES = 2
"""A search locates at most this many differences, since each can take dozens of replays."""
_LONGEST_PAUSE = 64
"""This is the most searches for which diagnosis is paused after it fails to confirm a race. The
pause doubles with each failure.
"""
_EARLY_SEARCHES = 3
"""This many early searches delay streams even if a recording shows no suspect, since a recording
cannot see all that a kernel touches."""
_NO_HINTS = Hints()
_MAX_RANKS = 4
_MAX_STREAMS = 8
_ALWAYS_COMPARED, _COMPARED_EVERY = 3, 4
"""The first three searches always compare two replays, and then at least every fourth does.

Where nothing can race, a later comparison only shows whether the results have begun to vary.
"""


@dataclass
class RaceHistory:
    """A `RaceHistory` holds the noise, workarounds and results of a loop's past race searches."""

    noise: Noise = field(default_factory=Noise)
    workarounds: list[Workaround] = field(default_factory=list)
    searches: int = 0
    unconfirmed: int = 0
    diagnose_from: int = 0
    """This is the count of searches at which diagnosis resumes, after it failed to confirm a
    race.
    """
    diagnosed_ranks: Counter[int] = field(default_factory=Counter)
    seen: set[Hashable] = field(default_factory=set)
    """This has the lines of each race that has been found."""
    harmless_lines: set[Hashable] = field(default_factory=set)
    """A recording suspected these lines, and a replay then delayed them to no effect."""
    harmless_launches: dict[int, set[int]] = field(default_factory=dict)
    """This maps a hash of a step's order of work to the launches that were delayed to no effect."""
    could_race: bool = True
    """The latest search found another stream or a copy that a delay could have made late."""
    is_unsafe_to_delay: bool = False
    """A recording shows a race that, if provoked, could give an unclamped kernel a bad index."""


class Search:
    """A `Search` compares a normal replay and some delayed ones with a synchronized one.

    Args:
        replayer: It runs the replays.
        history: What earlier searches have learnt. This search adds to it.
        provoke: Whether streams may be delayed.
        hints: What a recording has shown. The lines that it suspects are delayed first.
    """

    def __init__(
        self, replayer: Replayer, history: RaceHistory, provoke: bool, hints: Hints = _NO_HINTS
    ) -> None:
        self._hints, self._late_lines = hints, hints.late_lines
        self._is_cleared = hints.is_cleared and history.searches >= _EARLY_SEARCHES
        """This is True if a recording shows no race that a replay could confirm and the early
        searches are over, so that no stream needs a delay.
        """
        self._replayer, self._history, self._noise = replayer, history, history.noise
        self._provoke = provoke and not (self._is_cleared or history.is_unsafe_to_delay)
        self._suspects: list[tuple[Plan, Outcome]] = []
        self._delayed: list[Plan] = []
        self.normal: Outcome
        self.reference: Outcome
        self.inconclusive = False

    def run(self) -> Finding | None:
        """Return the finding for one race, or None.

        Every rank takes the same path through the phases, whatever it has seen itself.
        """
        replayer, coordinator = self._replayer, self._replayer.coordinator
        replayer.workarounds = self._history.workarounds
        if self._may_skip_comparison() and self._finds_nothing_to_delay():
            return None
        with replayer.phase():
            zeroed = replayer.history.pinned_blocks.total()
            self.normal = replayer.replay(NORMAL)
            # Until a replay has shown which pinned blocks to zero, they hold the right answers.
            if not self._provoke and replayer.history.pinned_blocks.total() > zeroed:
                self.normal = replayer.replay(NORMAL)
        with replayer.phase():
            plan = replace(self._timed(SYNCHRONIZED), describe=bool(self._late_lines))
            self.reference = replayer.replay(plan)
        with replayer.phase():
            can_race = self._screen()
        only_noise = coordinator.size == 1 and not can_race and not self.normal.trace.raised
        if only_noise and self._suspects:
            self._noise.learn([self.reference.values, self.normal.values])
        self._drop_familiar_noise()
        is_suspicious = any(coordinator.share(can_race and bool(self._suspects)))
        if is_suspicious:
            with replayer.phase():
                self._measure_noise()
        if not self._suspects and not self.reference.trace.left_running:
            for plan in self._delayed:
                launches, delayed = self.reference.trace.launches, delays.fully_delayed(plan)
                lines = {launches[index].place for index in delayed}
                self._history.harmless_lines |= lines.intersection(self._late_lines)
        finding = None
        if is_suspicious:
            finding = self._diagnose_in_turn(can_race and bool(self._suspects))
        is_harmless = not (self._suspects or self.reference.trace.left_running)
        if is_harmless and self._delayed and self._hints.is_cleared:
            earlier = self._history.harmless_launches.setdefault(self._order_of_work(), set())
            earlier.update(*map(delays.fully_delayed, self._delayed))
        return finding

    def _may_skip_comparison(self) -> bool:
        """Return whether this search may stop after one replay, if that shows nothing to delay."""
        history, replayer = self._history, self._replayer
        later = history.searches + 1 - _ALWAYS_COMPARED
        is_due = later <= 0 or later % _COMPARED_EVERY == 0
        could_race = history.could_race and not self._is_cleared
        has_cause = could_race or self._late_lines or replayer.alteration is not None
        return replayer.coordinator.size == 1 and not (is_due or has_cause)

    def _finds_nothing_to_delay(self) -> bool:
        """Run one normal replay, and return whether the search can end without a second.

        It can if the replay did not raise or warn, and no launch needs a delay. Only a second
        replay can tell whether a warning of the first will come in the real step.
        """
        outcome = self._replayer.replay(NORMAL, compare=())
        self.normal = self.reference = outcome
        if outcome.trace.raised or self._replayer.holds_messages:
            return False
        if not self._is_cleared and self._plans(outcome.trace, delays.SHORTEST_S):
            return False
        self._history.searches += 1
        return True

    def _timed(self, plan: Plan) -> Plan:
        return replace(plan, step_s=self.normal.trace.seconds)

    def _plans(self, trace: Trace, seconds: float) -> list[Plan]:
        """Return the plans that delay one stream each. Many streams take turns between searches."""
        replayer, turn = self._replayer, self._history.searches
        sees_all = replayer.method != "operators"
        is_batch, late_lines = replayer.is_batch, self._late_lines
        plans = delays.delayed_plans(trace, seconds, turn, sees_all, is_batch, late_lines)
        first = turn * _MAX_STREAMS % len(plans) if len(plans) > _MAX_STREAMS else 0
        return [self._timed(plan) for plan in (plans[first:] + plans[:first])[:_MAX_STREAMS]]

    def _order_of_work(self) -> int:
        return hash(tuple((launch.stream, launch.work) for launch in self.reference.trace.launches))

    def _harmless_launches(self) -> set[int]:
        """Return the indices of launches that need no delay, given a recording that shows no race.

        Those are the launches already delayed to no effect, and those on the streams that cuDNN
        keeps for its RNNs. A recording knows which memory their kernels touch.
        """
        if not self._hints.is_cleared:
            return set()
        trace = self.reference.trace
        streams = enumerate(launch.stream for launch in trace.launches)
        known = {index for index, stream in streams if stream not in trace.general_streams}
        return known.union(self._history.harmless_launches.get(self._order_of_work(), ()))

    def _screen(self) -> bool:
        """Run the delayed replays, and return whether the step does anything that could race."""
        # A check's first replay also fills caches, so it can be the slower of the two.
        timed = self.normal.trace, self.reference.trace
        seconds = min(delays.delay_length(trace, self._history.searches) for trace in timed)
        plans = self._plans(self.reference.trace, seconds)
        self._history.searches += 1
        self._history.could_race = bool(plans)
        harmless = self._harmless_launches()
        plans = [plan for plan in plans if delays.fully_delayed(plan) - harmless]
        for plan in plans if self._provoke else ():
            self._suspects.append((plan, self._replayer.replay(plan)))
            self._delayed.append(plan)
        if self.normal.values.names:
            self._suspects.append((self._timed(NORMAL), self.normal))
        self._drop_those_that_match()
        return bool(plans)

    def _drop_those_that_match(self) -> None:
        self._suspects = [(plan, seen) for plan, seen in self._suspects if self._is_wrong(seen)]

    def _drop_familiar_noise(self) -> None:
        """Discard the differing replays that known noise explains, unless a line is suspected.

        The suspected lines come from a recording.
        """
        if self._is_cleared or not self._late_lines:
            right, is_recorded_clean = self.reference.values, self._hints.is_cleared
            self._suspects = [
                (plan, seen)
                for plan, seen in self._suspects
                if not self._noise.is_familiar(right, seen.values, may_spread=is_recorded_clean)
            ]

    def _is_wrong(self, outcome: Outcome) -> bool:
        return bool(self._noise.wrong(self.reference.values, outcome.values))

    def _measure_noise(self) -> None:
        plan = self._timed(SYNCHRONIZED)
        more = [self._replayer.replay(plan).values for _ in range(_NOISE_REPLAYS)]
        self._noise.learn([self.reference.values, *more])
        self._drop_those_that_match()
        self._drop_familiar_noise()

    def _diagnose_in_turn(self, suspicious: bool) -> Finding | None:
        """Diagnose on one rank at a time, because one rank's race spoils the gradients of all."""
        coordinator, history = self._replayer.coordinator, self._history
        self.inconclusive = suspicious
        ready = suspicious and history.searches >= history.diagnose_from
        ranks = [rank for rank, wants in enumerate(coordinator.share(ready)) if wants]
        if ranks and coordinator.size > 1 and self._replayer.history.runs_under_a_mode is None:
            replay_under_a_mode(self._replayer, Naming)  # before one rank tries alone
        finding = None
        for rank in sorted(ranks, key=history.diagnosed_ranks.__getitem__)[:_MAX_RANKS]:
            history.diagnosed_ranks[rank] += 1
            with self._replayer.phase():
                if rank == coordinator.rank:
                    finding = self._diagnose()
        return finding

    def _diagnose(self) -> Finding | None:
        """Return the finding for the first wrong replay that repeats and is located, or None."""
        history, repeated = self._history, 0
        may_use_a_mode = self._replayer.history.runs_under_a_mode is not False
        for plan, outcome in self._suspects:
            diagnosis = Diagnosis(self._replayer, self._noise, self.reference, may_use_a_mode)
            if repeated == _MAX_DIAGNOSES or not diagnosis.repeats(plan, outcome):
                continue
            repeated += 1
            if (race := diagnosis.locate(plan, outcome, self._hints.early_lines)) is None:
                continue
            wrong = self._noise.wrong(self.reference.values, self.normal.values)
            finding = messages.race_finding(
                race,
                not wrong.keys().isdisjoint(race.reached),
                self.normal.values,
                self._replayer.snapshot.graph,
                self._replayer.method,
            )
            key = tuple((site.file, site.line) for site in finding.sites)
            history.workarounds.append(messages.workaround_for(race, again=key in history.seen))
            history.seen.add(key)
            return finding
        if repeated:
            history.unconfirmed += 1
            pause = min(2**history.unconfirmed // 4, _LONGEST_PAUSE)
            history.diagnose_from = history.searches + pause
        else:
            self._suspects = []
        return None
