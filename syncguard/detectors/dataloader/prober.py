"""Runs one loop's probes, one at a time, in an order that keeps real steps safe.

A delay on any stream would expose real steps to a batch that is not ready, so that is ruled out
first. After any finding in a loop, nothing in it is delayed again.
"""

from __future__ import annotations

import enum
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from syncguard.base.process import process
from syncguard.cuda import kernel_overrides
from syncguard.detectors.dataloader import messages
from syncguard.detectors.dataloader.discovery import Discovery
from syncguard.detectors.dataloader.not_ready import NotReady
from syncguard.detectors.dataloader.overwritten import Overwritten
from syncguard.detectors.dataloader.pinned_reuse import PinnedReuse
from syncguard.detectors.dataloader.probe import Fields, Hit, Probe, delay_for, steps_ahead
from syncguard.findings import Finding
from syncguard.replay.operator_trace import OperatorTrace
from syncguard.replay.plan import Trace
from syncguard.runtime.adapter import Step
from syncguard.runtime.check import CheckResult
from syncguard.runtime.loop_state import LoopState
from syncguard.state import memory
from syncguard.state.batch import graph_of_batch

_DEEPEST_PREFETCH = 4
_MAX_INTERRUPTIONS = 4


class Next(enum.Enum):
    """A probe that is yet to run."""

    DISCOVERY, NOT_READY, OVERWRITTEN, PINNED_REUSE = range(4)


def end_other_probes(prober: Prober | None = None, wait: bool = True) -> None:
    """Another loop is about to run, and its steps must not meet this one's delays."""
    if process.open_probe not in (None, prober):
        process.open_probe.interrupt(wait)


class Prober:
    """One loop's agenda of probes, and the hits that they have had."""

    wait_for_gpu: Callable[[], None]

    def __init__(self, loop: LoopState) -> None:
        self._loop = weakref.proxy(loop)
        self._schedule = loop.schedule
        self._probe: Probe | None = None
        self._agenda: list[Next] = []
        self._operator_trace: OperatorTrace | None = None
        self._hits: Counter[str] = Counter()
        self._reported: set[str] = set()
        self._depth = self._last_index = self._interruptions = 0
        self._is_blind = False
        """The last check did not show what the step does with its batch, or whether it races."""
        self._knows_step = self._step_is_plain = self._on_device = False
        self.wants_check = False
        """Something was seen once, and the next step should be checked to see it again."""
        self.silenced = False
        self.trace = Trace()
        """What the step did at the last check."""
        self.completed = 0
        self.findings: list[Finding] = []

    @property
    def is_active(self) -> bool:
        return self._probe is not None or bool(self._agenda)

    @property
    def is_delaying(self) -> bool:
        return self._probe is not None and self._probe.delays_streams

    def plan_round(self, batch: Any) -> bool:
        """Before a check. Returns whether probes need that check to trace operators."""
        if self.silenced or not torch.cuda.is_initialized():
            return False
        if not self.is_active and self._schedule.start_probing():
            self._agenda = [Next.DISCOVERY]
        return self._agenda[:1] in ([Next.DISCOVERY], [Next.OVERWRITTEN]) and bool(
            self._fields(batch)
        )

    def checked(self, result: CheckResult, unseen: bool) -> None:
        """`unseen`: the check was skipped, or this step's operators cannot be traced."""
        traced = result.operator_trace
        self.trace = result.trace
        self.wants_check = False
        self._operator_trace = traced or self._operator_trace
        self._is_blind = unseen
        self._knows_step = unseen or traced is not None
        read = [path for path in result.changed_fields if traced is None or path in traced.read]
        if read:
            self._count(Hit("batch-overwritten", read[0], (), 0.0, messages.DURING_STEP))

    def arrive(self, step: Step, batch: Any) -> None:
        follows, self._last_index = step.batch_index == self._last_index + 1, step.batch_index
        if self._probe is not None and not follows:  # a new epoch's loader has no lead yet
            self.interrupt()
        if self._probe is not None:
            self._probe.in_step = True
            self._advance(self._probe.arrive, batch)

    def start(self, step: Step, batch: Any) -> None:
        """Just before the real step."""
        self._last_index, knows_step, self._knows_step = step.batch_index, self._knows_step, False
        while self._probe is None and self._agenda and not self.silenced:
            if self._agenda[0] == Next.OVERWRITTEN and not knows_step:
                return  # it must know what this very step does after its last read
            if self._agenda[0] != Next.DISCOVERY and self._is_blind and not self._step_is_plain:
                self._agenda = []
                return
            self._probe = self._make(self._agenda[0], self._fields(batch))
            if self._probe is None:
                self._agenda.pop(0)
            else:
                process.open_probe = self
                self._probe.open()

    def leave(self, batch: Any) -> None:
        if self._probe is not None:
            self._advance(self._probe.leave, batch)
        if self._probe is not None:
            self._probe.in_step = False

    def interrupt(self, wait: bool = True) -> None:
        """Drop the open probe. It is tried again, unless this keeps happening."""
        self._interruptions += self._probe is not None
        if self._interruptions >= _MAX_INTERRUPTIONS:
            self._agenda, self._interruptions, self._depth = [], 0, 0
        self._close(wait)

    def _close(self, wait: bool = True) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            process.open_probe = None
            self._schedule.charge(probe.delayed_s, probing=True)
            probe.close(wait)

    def _fields(self, batch: Any) -> Fields:
        if not self._loop.adapter.hands_over_device_memory():
            return {}
        graph = graph_of_batch(batch)
        if graph.signals:  # a batch that carries an event may be meant to arrive unfinished
            return {}
        return {p: t for p, t in graph.tensors if t.is_cuda and memory.is_dense(t) and t.numel()}

    def _make(self, name: Next, fields: Fields) -> Probe | None:
        seconds = self._schedule.step_seconds
        traced = None if self._is_blind else self._operator_trace
        reach = steps_ahead(len(self.trace.launches))
        if name == Next.DISCOVERY:
            self._on_device = bool(fields)
            return Discovery(watches_step=self._is_blind)
        if name == Next.PINNED_REUSE:
            # A step that syncs would only sit out the rest of a longer delay.
            steps = 2 if self.trace.waits else reach
            return PinnedReuse(
                delay_for(steps, seconds), find_writer=bool(self._hits["early-host-write"])
            )
        if traced is None and not self._is_blind:
            return None
        if name == Next.NOT_READY:
            paths = frozenset(fields) if traced is None else traced.read_at_once
            return NotReady(paths, self._depth, seconds, fields) if paths else None
        paths = frozenset(fields) if traced is None else traced.read_to_the_end.intersection(fields)
        return Overwritten(paths, seconds, reach, may_sync=traced is None) if paths else None

    def _advance(self, event: Callable[[Fields], None], batch: Any) -> None:
        probe = self._probe
        assert probe is not None
        if not probe.done:
            try:
                with memory.plain_torch(), kernel_overrides.bypassed():
                    event(self._fields(batch))
            except torch.OutOfMemoryError:
                probe.done = True
        if probe.done:
            self._close()
            if probe.error is not None:
                raise probe.error
            self._conclude(probe)

    def _conclude(self, probe: Probe) -> None:
        self.completed += probe.delays_streams
        if probe.hit is not None:
            self._count(probe.hit)
        elif isinstance(probe, NotReady) and self._may_go_deeper(probe):
            self._depth += 1
        else:
            self._agenda.pop(0)
            self._depth = 0
            if isinstance(probe, Discovery):
                self._follow(probe)

    def _may_go_deeper(self, probe: NotReady) -> bool:
        """Not if the step works on a delayed stream too: real steps would then be provoked."""
        used = set(self._operator_trace.trace.handles) if self._operator_trace else set()
        shared = any(stream.cuda_stream in used for stream in probe.loader_streams)
        return probe.runs_further_ahead and self._depth < _DEEPEST_PREFETCH and not shared

    def _follow(self, discovery: Discovery) -> None:
        self._step_is_plain = self._is_blind and discovery.step_is_plain
        if self._on_device:
            self._agenda += [Next.NOT_READY] if discovery.loader_streams else []
            self._agenda += [Next.OVERWRITTEN]
        self.wait_for_gpu()
        self._agenda += [Next.PINNED_REUSE] if discovery.keeps_pinned_memory else []

    def _count(self, hit: Hit) -> None:
        if hit.kind in self._reported:
            return
        self._hits[hit.kind] += 1
        if self._hits[hit.kind] < messages.REPEATS:
            self.wants_check = hit.kind == "batch-overwritten"
            return
        self._reported.add(hit.kind)
        self.findings.append(
            messages.loader_finding(hit, self._loop.adapter.loader(), self._operator_trace)
        )
        self.silence()

    def silence(self) -> None:
        self.silenced, self._agenda = True, []
        self.interrupt()
