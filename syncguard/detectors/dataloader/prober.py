"""Runs one loop's probes, one at a time, in an order that keeps real steps safe.

A delay on any stream would expose real steps to a batch that is not ready, so that is ruled out
first. After any finding in a loop, nothing in it is delayed again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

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
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.schedule import Schedule
from syncguard.state import memory
from syncguard.state.batch import graph_of_batch

_DEEPEST_PREFETCH = 4
_MAX_INTERRUPTIONS = 4

running: Prober | None = None
"""Probes patch the process, so all guards in it share one turn."""


def end_others(prober: Prober | None = None, wait: bool = True) -> None:
    """Another loop is about to run, and its steps must not meet this one's delays."""
    if running is not None and running is not prober:
        running.interrupt(wait)


class Prober:
    def __init__(
        self, adapter: LoopAdapter, schedule: Schedule, settle: Callable[[], None]
    ) -> None:
        """`settle` waits for the GPU and lets go of the batches that the guard itself holds."""
        self.adapter, self._schedule, self._settle = adapter, schedule, settle
        self._probe: Probe | None = None
        self._agenda: list[str] = []
        self._operator_trace: OperatorTrace | None = None
        self._hits: Counter[str] = Counter()
        self._reported: set[str] = set()
        self._depth = self._last_index = self._interruptions = 0
        self._has_no_operator_trace = False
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
        """Before a check. Returns whether probes need that check to survey the step."""
        if self.silenced or not torch.cuda.is_initialized():
            return False
        if not self.is_active and self._schedule.start_probing():
            self._agenda = ["scout"]
        return self._agenda[:1] in (["scout"], ["overwritten"]) and bool(self._fields(batch))

    def checked(
        self, operator_trace: OperatorTrace | None, changed_fields: Sequence[str], unseen: bool
    ) -> None:
        """`unseen`: the check was skipped, or this step cannot be surveyed."""
        self._operator_trace, self.wants_check = operator_trace or self._operator_trace, False
        self._has_no_operator_trace = unseen
        self._knows_step = unseen or operator_trace is not None
        read = [
            path for path in changed_fields if operator_trace is None or path in operator_trace.read
        ]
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
        global running
        self._last_index, knows_step, self._knows_step = step.batch_index, self._knows_step, False
        while self._probe is None and self._agenda and not self.silenced:
            if self._agenda[0] == "overwritten" and not knows_step:
                return  # it must know what this very step does after its last read
            if (
                self._agenda[0] != "scout"
                and self._has_no_operator_trace
                and not self._step_is_plain
            ):
                self._agenda = []
                return
            self._probe = self._make(self._agenda[0], self._fields(batch))
            if self._probe is None:
                self._agenda.pop(0)
            else:
                running = self
                self._probe.open()

    def leave(self, batch: Any) -> None:
        if self._probe is not None:
            self._advance(self._probe.leave, batch)
        if self._probe is not None:
            self._probe.in_step = False

    def make_way(self) -> None:
        """A check cannot wait, because the other ranks are starting theirs."""
        if self.is_delaying:
            self.interrupt()

    def interrupt(self, wait: bool = True) -> None:
        """Drop the open probe. It is tried again, unless this keeps happening."""
        self._interruptions += self._probe is not None
        if self._interruptions >= _MAX_INTERRUPTIONS:
            self._agenda, self._interruptions, self._depth = [], 0, 0
        self._close(wait)

    def _close(self, wait: bool = True) -> None:
        global running
        probe, self._probe = self._probe, None
        if probe is not None:
            running = None
            self._schedule.charge(probe.delayed_s, probing=True)
            probe.close(wait)

    def _fields(self, batch: Any) -> Fields:
        if not self.adapter.hands_over_device_memory():
            return {}
        graph = graph_of_batch(batch)
        if graph.signals:  # a batch that carries an event may be meant to arrive unfinished
            return {}
        return {p: t for p, t in graph.tensors if t.is_cuda and memory.is_dense(t) and t.numel()}

    def _make(self, name: str, fields: Fields) -> Probe | None:
        seconds, operator_trace = (
            self._schedule.step_seconds,
            None if self._has_no_operator_trace else self._operator_trace,
        )
        reach = steps_ahead(len(self.trace.launches))
        if name == "scout":
            self._on_device = bool(fields)
            return Discovery(watches_step=self._has_no_operator_trace)
        if name == "staging":
            # A step that syncs would only sit out the rest of a longer delay.
            steps = 2 if self.trace.waits else reach
            return PinnedReuse(
                delay_for(steps, seconds), find_writer=bool(self._hits["early-host-write"])
            )
        if operator_trace is None and not self._has_no_operator_trace:
            return None
        if name == "not ready":
            paths = frozenset(fields) if operator_trace is None else operator_trace.read_at_once
            return NotReady(paths, self._depth, seconds, fields) if paths else None
        paths = (
            frozenset(fields)
            if operator_trace is None
            else operator_trace.read_to_the_end.intersection(fields)
        )
        return (
            Overwritten(paths, seconds, reach, may_sync=operator_trace is None) if paths else None
        )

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
        """Not if the step works on a held stream too: real steps would then be provoked."""
        used = set(self._operator_trace.trace.handles) if self._operator_trace else set()
        shared = any(stream.cuda_stream in used for stream in probe.loader_streams)
        return probe.runs_further_ahead and self._depth < _DEEPEST_PREFETCH and not shared

    def _follow(self, discovery: Discovery) -> None:
        self._step_is_plain = self._has_no_operator_trace and discovery.step_is_plain
        if self._on_device:
            self._agenda += ["not ready"] if discovery.loader_streams else []
            self._agenda += ["overwritten"]
        self._settle()
        self._agenda += ["staging"] if discovery.keeps_pinned_memory else []

    def _count(self, hit: Hit) -> None:
        if hit.kind in self._reported:
            return
        self._hits[hit.kind] += 1
        if self._hits[hit.kind] < messages.REPEATS:
            self.wants_check = hit.kind == "batch-overwritten"
            return
        self._reported.add(hit.kind)
        self.findings.append(
            messages.loader_finding(hit, self.adapter.loader(), self._operator_trace)
        )
        self.silence()

    def silence(self) -> None:
        self.silenced, self._agenda = True, []
        self.interrupt()
