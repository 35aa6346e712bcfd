"""Replays a step under a dispatch mode, to find the operators that sync or read the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from syncguard.base import stacks, torch_private
from syncguard.base.errors import StepRaised
from syncguard.base.stacks import Stack
from syncguard.cuda import dispatch
from syncguard.replay.plan import Plan, Trace, Work
from syncguard.replay.recorder import TraceRecorder
from syncguard.replay.replayer import Replayer, ReplayObserver
from syncguard.state.batch import BatchCopy, Field, addresses_of

_UNDERSTOOD = ("aten", *torch_private.COLLECTIVE_NAMESPACES, "prim", "profiler")


@dataclass(frozen=True)
class OperatorTrace:
    """An `OperatorTrace` is a trace with operator names, and each batch field's first read."""

    trace: Trace
    opaque: bool
    """This says whether compiled or custom kernels ran. Their reads go unseen, and their
    device-side asserts can still fire."""
    read: frozenset[str]
    """These are the paths of the batch fields that the step reads, or may read unobserved."""
    first_reads: dict[str, Stack]


class Naming(torch_private.OperatorMode):
    """This dispatch mode tells a recorder which operator each launch belongs to."""

    def __init__(self, recorder: TraceRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    @dispatch.past_the_fence
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        launches = self.recorder.trace.launches
        first, self.recorder.operation = len(launches), dispatch.name_of(operator)
        self.recorder.reads_a_bool = reads_a_bool(self.recorder.operation, args)
        try:
            result = operator(*args, **kwargs)
        finally:
            self.recorder.operation = ""
        self.ran(operator, (args, kwargs), result, range(first, len(launches)))
        return result

    def ran(self, operator: Any, arguments: Any, result: Any, launches: range) -> None:
        """Let a subclass act on an operator that has run, given the indices of its launches."""


def reads_a_bool(operation: str, args: tuple[Any, ...]) -> bool:
    """Return whether an operator hands Python a truth value, as a comparison in an `if` does."""
    return operation == "equal" or (
        operation == "_local_scalar_dense" and args[0].dtype is torch.bool
    )


class _BatchReads(Naming):
    """This dispatch mode records the stack of the first operator to read each batch field."""

    def __init__(self, recorder: TraceRecorder, fields: list[tuple[str, Field]]) -> None:
        super().__init__(recorder)
        self._unread = [(path, span) for path, field in fields if (span := addresses_of(field))]
        self.stacks: dict[str, Stack] = {}
        self.foreign = False

    def ran(self, operator: Any, arguments: Any, result: Any, launches: range) -> None:
        self.foreign |= operator.namespace not in _UNDERSTOOD
        if not self._unread or not dispatch.does_work(operator):
            return
        if dispatch.name_of(operator).endswith("_like"):
            return
        for used in map(addresses_of, torch_private.tensors_in(arguments)):
            for path, field in self._unread:
                if used.start < field.stop and field.start < used.stop and path not in self.stacks:
                    self.stacks[path] = stacks.capture()
        self._unread = [(path, span) for path, span in self._unread if path not in self.stacks]


def replay_under_a_mode(replayer: Replayer, observer: ReplayObserver) -> Trace | None:
    """Return the trace of a replay under a dispatch mode, or None if the step raises under one.

    Some operators take another path under a mode, and `ctc_loss` can raise on it. A step that has
    raised is not tried again. All ranks call this together, because an error on one alone would
    leave the others in a collective.
    """
    if (history := replayer.history).runs_under_a_mode is False:
        return None
    try:
        trace = replayer.replay(Plan(describe=True), observer, compare=()).trace
    except StepRaised:
        history.runs_under_a_mode = False
        raise
    history.runs_under_a_mode = not trace.raised
    return trace if history.runs_under_a_mode else None


def trace_operators(replayer: Replayer, batch_copy: BatchCopy) -> OperatorTrace | None:
    """Return the operator trace of one replay, or None if the step raises under a dispatch mode."""
    fields = [(path, ours) for path, _, ours in batch_copy.fields]
    modes: list[_BatchReads] = []

    def observe(recorder: TraceRecorder) -> _BatchReads:
        modes.append(_BatchReads(recorder, fields))
        return modes[0]

    if (trace := replay_under_a_mode(replayer, observe)) is None:
        return None
    reads = modes[0].stacks
    unnamed = any(not launch.operation and launch.work is Work.KERNEL for launch in trace.launches)
    opaque = modes[0].foreign or unnamed or replayer.snapshot.graph.compiled
    # A batch that carries an event or a future may be meant to arrive unfinished.
    read = frozenset(
        path
        for path, field in fields
        if (path in reads or opaque or isinstance(field, np.ndarray)) and not batch_copy.has_signals
    )
    return OperatorTrace(trace, opaque, read, reads)
