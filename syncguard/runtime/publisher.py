"""Hands findings to the reporter, keeps the report's totals, and acts on `on_finding`."""

from __future__ import annotations

import itertools
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch

from syncguard.base.errors import CannotReplay, GuardDisabled, UsersError
from syncguard.base.process import has_ranks
from syncguard.cuda import availability, streams
from syncguard.findings import Finding, SyncGuardError, is_lenient
from syncguard.options import PARTS, Options
from syncguard.report import Report
from syncguard.reporting import console, files, terminal
from syncguard.reporting.reporter import Reporter, identity
from syncguard.reporting.text import printable_lines
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import CheckResult, Found

_MAX_NAMES = 50
_MAX_REASONS = 20
_OWN_GUARD = "The program's own guard keeps its options, and ignores {}. Set them in the program."
_REPLAYS_ARE_OFF = '"replays" is disabled and no CUDA work was recorded'


class FindingPublisher:
    """A publisher sends one guard's findings to the console, files, loggers and other ranks."""

    _tracebacks: Path | None = None

    def __init__(self, options: Options) -> None:
        self.report = Report()
        self.reporter = Reporter(self.report, options.ignore)
        self.silent = False
        """With this set, no finding and no summary is printed."""
        self.told: set[str] = set()
        """These reasons for skipping a check have been printed."""
        self._options = options
        self._clock = 0.0
        self._summarised: object = None
        self._titles: dict[str, str] = {}
        self._namesakes: Counter[str] = Counter()

    def start_run(self) -> None:
        self._clock = time.perf_counter()

    def start_loop(self, loop: LoopState, dirpath: Path | None, loggers: list[object]) -> None:
        rank = loop.coordinator.rank
        self.reporter.open(dirpath, loggers, rank)
        self._tracebacks = dirpath and dirpath / f"errors-rank{rank}.txt"
        for part in self._options.disable:
            self.note_limit(f"{PARTS[part]} (disabled)")
        runs_steps = loop.adapter.has_step_function and loop.adapter.has_real_steps
        if runs_steps and rank == 0 and (flags := self._options.unused_flags()):
            self.note(_OWN_GUARD.format(", ".join(flags)), aloud=True)
        replays = "replays" not in self._options.disable
        if not replays:
            self.report._coverage.no_cuda_reason = _REPLAYS_ARE_OFF
        elif (reason := loop.adapter.skip_reason()) and rank == 0:
            self.told.add(reason)
            self.tell(
                f"No {loop.adapter.loop} step will be replayed: {reason}. Real iterations are "
                "still watched, and so are crashes and hangs."
            )

    def add_costs(self, costs: Mapping[Activity, float]) -> None:
        """Add the activities' seconds, and the wall time since the last call, to the summary."""
        coverage, earlier, self._clock = self.report._coverage, self._clock, time.perf_counter()
        coverage.wall_seconds += self._clock - earlier
        for activity, seconds in costs.items():
            coverage.check_seconds += seconds
            coverage.costs[activity.value] = coverage.costs.get(activity.value, 0.0) + seconds

    def close(self, logger_step: int) -> None:
        """Close the reporter at the end of a run, and print the summary if its counts changed.

        An evaluator ends a run every epoch, and would otherwise repeat the same summary.
        """
        news = (self.report.checks, len(self.report.findings), dict(self.report.skipped))
        self.reporter.close(logger_step, self.silent or news == self._summarised)
        self._summarised = news

    tell = staticmethod(terminal.tell)

    def announcing(self, text: str) -> AbstractContextManager[None]:
        """Return a context that prints `text` on rank 0 if its block keeps the user waiting."""
        is_shown = not self.silent and not (has_ranks() and torch.distributed.get_rank())
        return terminal.announcing(text) if is_shown else nullcontext()

    def tell_failure(self, outcome: str, error: BaseException) -> None:
        """Tell the user that the guard itself has failed, and save or print the traceback."""
        said = f"SyncGuard has failed, and {outcome} ({reason_of(error)}). The job carries on."
        text = "".join(traceback.format_exception(error))
        if (path := self._tracebacks) is not None:
            with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                print(time.ctime(), said, text, sep="\n", file=file, flush=True)
                self.tell(f"{said} The traceback is in {path}")
                return
        self.tell(said)
        with suppress(Exception):
            print(printable_lines(text), file=sys.stderr)

    def note_thinned(self, work: str) -> None:
        """Have the summary say that some work was done less often, to keep within the budget."""
        if work not in self.report._coverage.thinned:
            self.report._coverage.thinned.append(work)

    def note_limit(self, limit: str) -> None:
        """Have the summary say that something was not checked."""
        if limit not in self.report._coverage.limits:
            self.report._coverage.limits.append(limit)

    def note(self, text: str, aloud: bool = False) -> None:
        """Add a line to the summary. With `aloud`, print it now too."""
        if text not in self.report._coverage.notes:
            self.report._coverage.notes.append(text)
            if aloud:
                self.tell(text)

    def skipped(self, refusal: CannotReplay, rank: int) -> None:
        """Count a skipped check, and print its reason the first time."""
        skipped, reason = self.report.skipped, refusal.reason
        if reason not in skipped and len(skipped) >= _MAX_REASONS:
            reason = "other reasons"
        skipped[reason] = skipped.get(reason, 0) + 1
        if reason not in self.told and rank == 0 and not self.silent:
            self.tell(f"A check was skipped: {refusal.reason}. {refusal.way_out}".strip())
        self.told.add(reason)

    def _count(self, counts: dict[str, int], loop: LoopState) -> None:
        """Add one to a loop's entry in `counts`.

        The key is the loop's title, with a suffix such as "#2" if another loop has the same title.
        """
        adapter = loop.adapter
        if (title := self._titles.get(adapter.name)) is None:
            self._namesakes[adapter.title] += 1
            number = self._namesakes[adapter.title]
            title = f"{adapter.title} #{number}" if number > 1 else adapter.title
            self._titles[adapter.name] = title
        counts[title] = counts.get(title, 0) + 1

    def count_step(self, loop: LoopState) -> None:
        self.report._coverage.steps += 1
        self._count(self.report._coverage.iterations, loop)

    def count_watched(self, loop: LoopState, saw_cuda: bool) -> None:
        if saw_cuda:
            self.report.cuda_checked = True
            self._count(self.report._coverage.watched, loop)

    def count_check(
        self, result: CheckResult, loop: LoopState, loops: Collection[LoopState]
    ) -> None:
        """Add a check to the report's totals: its coverage, or the reason that it was skipped."""
        if result.skipped:
            self.skipped(result.skipped, loop.coordinator.rank)
            return
        report, coverage = self.report, self.report._coverage
        report.checks += 1
        self._count(coverage.replayed, loop)
        coverage.compared_values = max(coverage.compared_values, result.values)
        coverage.snapshot_bytes = max(coverage.snapshot_bytes, result.snapshot_bytes)
        levels = [level for each in loops for level in each.noise.levels.values()]
        coverage.noise, coverage.noisy_values = max(levels, default=0.0), len(levels)
        time_dependent = {name for loop in loops for name in loop.noise.time_dependent}
        coverage.not_compared = sorted(time_dependent)[:_MAX_NAMES]
        for analysis in result.analyses:
            coverage.unconfirmed += analysis.unconfirmed
            for limit in analysis.not_checked:
                self.note_limit(limit)
        if any(loop.replays.runs_under_a_mode is False for loop in loops):
            self.note_limit("host syncs, since the step raises under a dispatch mode")
        if not all(loop.replays.ranks.waits_for_collectives for loop in loops):
            self.note_limit("unwaited collectives (a wait for one timed out)")
        if not result.trace.launches:
            why = availability.why_no_gpu()
            coverage.no_cuda_reason = f"{why and f'{why}, so '}the step ran on the CPU"
        elif streams.launches_block():
            coverage.no_cuda_reason = "CUDA_LAUNCH_BLOCKING=1 is set, which hides races"
        else:
            report.cuda_checked = True
            coverage.methods = list(dict.fromkeys([*coverage.methods, result.method]))

    def publish(self, loop: LoopState, step: Step, findings: Sequence[Finding]) -> list[Finding]:
        """Report findings, and return the new ones.

        Only the first rank with a finding prints it.
        """
        coordinator = loop.coordinator
        first = [each for each in findings if coordinator.is_first_with(repr(identity(each)))]
        new = self.reporter.publish(first, step.logger_step, self.silent)
        new += self.reporter.publish(
            [f for f in findings if f not in first], step.logger_step, quiet=True
        )
        for finding in new:
            with UsersError.carrying():
                step.adapter.on_finding(finding)
        return new

    def found_alone(self, replies: Sequence[Found]) -> list[Finding]:
        """Publish the findings that an observer made outside a check, and return those to act on.

        With several ranks the list is empty, since they act together at their next `exchange`.
        """
        to_act_on = []
        for (loop, step, is_stamped), group in itertools.groupby(replies, lambda found: found[1:]):
            rank, several = loop.coordinator.rank, loop.coordinator.size > 1
            findings = [
                replace(found.finding, rank=rank) if is_stamped else step.stamp(found.finding, rank)
                for found in group
            ]
            if several:
                loop.unshared += self.publish(loop, step, [_seen_by(f, [rank]) for f in findings])
            else:
                to_act_on += self.publish(loop, step, findings)
        return to_act_on

    def exchange(self, loop: LoopState, step: Step, findings: Sequence[Finding]) -> list[Finding]:
        """Share findings among ranks after a rendezvous, and return the bugs new on any rank."""
        coordinator = loop.coordinator
        own = [step.stamp(each, coordinator.rank) for each in findings]
        if coordinator.size == 1:
            return [each for each in self.publish(loop, step, own) if not each.is_advice]
        earlier, loop.unshared = loop.unshared, []
        everyone = _gather(loop, [*earlier, *own])
        ranks: dict[Hashable, list[int]] = defaultdict(list)
        for finding in everyone:
            ranks[identity(finding)].append(finding.rank)
        new = self.publish(loop, step, [_seen_by(f, ranks[identity(f)]) for f in own])
        if coordinator.rank == 0 and everyone:
            others = [_seen_by(f, ranks[identity(f)]) for f in everyone if f.rank != 0]
            self.reporter.forward(others, step.logger_step)
        return _gather(loop, [f for f in (*earlier, *new) if not f.is_advice]) if everyone else []

    def act(self, step: Step, bugs: Sequence[Finding]) -> None:
        """Stop the loop or raise, if `on_finding` asks for that."""
        policy = self._options.on_finding
        bugs = [each for each in bugs if not is_lenient(each)]
        if bugs and policy != "warn" and not (policy == "stop" and step.adapter.stop()):
            distinct = tuple({identity(bug): bug for bug in bugs}.values())
            raise SyncGuardError("\n\n".join(map(console.render_finding, distinct)), distinct)


def reason_of(error: BaseException) -> str:
    """Return one line on a failure of the guard, on this rank or on another."""
    return str(error) if isinstance(error, GuardDisabled) else f"{type(error).__name__}: {error}"


def _gather(loop: LoopState, findings: Sequence[Finding]) -> list[Finding]:
    shared = loop.coordinator.share([files.to_record(each) for each in findings])
    return [files.from_record(record) for records in shared for record in records]


def _seen_by(finding: Finding, ranks: list[int]) -> Finding:
    return replace(finding, evidence={**finding.evidence, "ranks": sorted(set(ranks))})
