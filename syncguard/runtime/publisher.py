"""Hands findings to the reporter, keeps the report's account, and acts on `on_finding`."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from syncguard.base.errors import CannotReplay
from syncguard.cuda import streams, zero_free_memory
from syncguard.findings import Finding, SyncGuardError
from syncguard.options import Options
from syncguard.replay.plan import Work
from syncguard.report import Report
from syncguard.reporting import console, files
from syncguard.reporting.reporter import Reporter, identity
from syncguard.reporting.text import printable
from syncguard.runtime.adapter import Step, UsersError
from syncguard.runtime.check import Result
from syncguard.runtime.loop_state import LoopState

_MAX_CLOCKS = 50
_MAX_REASONS = 20


class FindingPublisher:
    def __init__(self, options: Options) -> None:
        self.report = Report()
        self.reporter = Reporter(self.report, options.ignore)
        self.silent = False
        """Print no finding and no summary."""
        self.told: set[str] = set()
        """The reasons for skipping that have been printed."""
        self._options = options

    def tell(self, text: str) -> None:
        with suppress(Exception):
            sys.stderr.write(f"\n{console.PREFIX} {printable(text)}\n")

    def note_limit(self, limit: str) -> None:
        if limit not in self.report._coverage.limits:
            self.report._coverage.limits.append(limit)

    def skipped(self, refusal: CannotReplay, rank: int) -> None:
        """The first of each reason is printed."""
        skipped, reason = self.report.skipped, refusal.reason
        if reason not in skipped and len(skipped) >= _MAX_REASONS:
            reason = "other reasons"
        skipped[reason] = skipped.get(reason, 0) + 1
        if reason not in self.told and rank == 0 and not self.silent:
            self.tell(f"A check was skipped: {refusal.reason}. {refusal.way_out}".strip())
        self.told.add(reason)

    def account(self, result: Result, loops: Collection[LoopState], rank: int) -> None:
        if result.skipped:
            self.skipped(result.skipped, rank)
            return
        report, coverage = self.report, self.report._coverage
        report.checks += 1
        coverage.compared_values = max(coverage.compared_values, result.values)
        coverage.snapshot_bytes = max(coverage.snapshot_bytes, result.snapshot_bytes)
        known = [loop.memory.history for loop in loops]
        levels = [level for each in known for level in each.noise.levels.values()]
        coverage.noise, coverage.noisy_values = max(levels, default=0.0), len(levels)
        coverage.not_compared = sorted({n for k in known for n in k.noise.time_dependent})[
            :_MAX_CLOCKS
        ]
        coverage.unconfirmed = sum(each.unconfirmed for each in known)
        if any(each.watchable is False for each in known):
            self.note_limit("host syncs, since the step raises under a dispatch mode")
        if not all(loop.memory.ranks.waits_for_collectives for loop in loops):
            self.note_limit("unwaited collectives (a wait for one timed out)")
        if not result.trace.launches:
            no_gpu = "" if torch.cuda.is_available() else "there is no GPU, so "
            coverage.no_cuda_reason = f"{no_gpu}the step ran on the CPU"
        elif streams.launches_block():
            coverage.no_cuda_reason = "CUDA_LAUNCH_BLOCKING=1 is set, which hides races"
        else:
            report.cuda_checked = True
            self._note_blind_spots(result)

    def _note_blind_spots(self, result: Result) -> None:
        if result.method not in self.report._coverage.methods:
            self.report._coverage.methods.append(result.method)
        if result.method == "operators":
            self.note_limit("launches inside compiled code and custom kernels (CUPTI was not free)")
        if any(launch.work is Work.GRAPH for launch in result.trace.launches):
            self.note_limit("launches inside CUDA graphs")
        if len(result.trace.handles) > (queues := streams.work_queues()):
            self.note_limit(
                "races between streams that share a work queue (the step has more streams than "
                f"CUDA_DEVICE_MAX_CONNECTIONS, which is {queues})"
            )
        if not self._options.provoke:
            self.note_limit("races that need a delay to show, and loaders (provoke=False)")
        if not zero_free_memory.is_possible():
            self.note_limit("races hidden by stale memory (this allocator cannot be scrubbed)")

    def publish(self, loop: LoopState, step: Step, findings: Sequence[Finding]) -> list[Finding]:
        """Only the first rank to see a finding prints it."""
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

    def found_alone(
        self, loop: LoopState, step: Step, findings: Sequence[Finding]
    ) -> list[Finding]:
        """Returns the bugs to act on now. Several ranks act together, at their next meeting."""
        rank, several = loop.coordinator.rank, loop.coordinator.size > 1
        stamped = [step.stamp(each, rank) for each in findings]
        new = self.publish(loop, step, [_seen_by(f, [rank]) if several else f for f in stamped])
        if several:
            loop.unshared += new
        return [] if several else new

    def exchange(self, loop: LoopState, step: Step, findings: Sequence[Finding]) -> list[Finding]:
        """At a meeting. Returns the bugs that are new on any rank, the same on all."""
        coordinator, own = (
            loop.coordinator,
            [step.stamp(each, loop.coordinator.rank) for each in findings],
        )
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
        policy = self._options.on_finding
        if bugs and policy != "warn" and not (policy == "stop" and step.adapter.stop()):
            distinct = tuple({identity(bug): bug for bug in bugs}.values())
            raise SyncGuardError("\n\n".join(map(console.render_finding, distinct)), distinct)


def _gather(loop: LoopState, findings: Sequence[Finding]) -> list[Finding]:
    shared = loop.coordinator.share([files.to_record(each) for each in findings])
    return [files.from_record(record) for records in shared for record in records]


def _seen_by(finding: Finding, ranks: list[int]) -> Finding:
    return replace(finding, evidence={**finding.evidence, "ranks": sorted(set(ranks))})
