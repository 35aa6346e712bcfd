"""Finds a batch that changes after the loader has handed it over, by comparing its values."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Collection
from typing import Any

from syncguard.base import stacks
from syncguard.findings import Finding, Frame, Site
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import CheckResult, Found
from syncguard.state import memory
from syncguard.state.batch import (
    Field,
    addresses_of,
    fields_in,
    graph_of_batch,
    same_bits,
    sample_of,
)

_REPEATS = 2
_LOOK_AHEAD_STEPS = 12
_DURING_STEP = (
    "Something else writes to {} while the step is using it.",
    "Give the writer one more buffer, or hand over a copy.\n"
    "A buffer is free only when the next batch has been asked for.",
    "the loader's memory, after a check",
)
_LOOK_AHEAD = (
    "The trainer fetches one batch ahead, and that fetch overwrites {} before its step runs.",
    "Hand over a copy, or give the loader a __len__, so that the trainer does not fetch ahead.",
    "the waiting batch, after the next fetch",
)


class _Changes:
    """`_Changes` holds the changes that have been seen in one loop's batches."""

    def __init__(self, loop: LoopState) -> None:
        self.hits: Counter[tuple[str, str, str]] = Counter()
        self.wants_check = False
        self.findings: list[Finding] = []
        self.waiting: list[tuple[str, Field, Field]] = []
        """This lists the fields of the batch that was fetched ahead, to compare when its step is
        due. Each tuple has the field's path, its tensor or array, and a sample of its values.
        """
        self.addresses: dict[str, range] = {}
        """This maps each field of the latest batch that was fetched ahead to its addresses."""


class LoaderDetector(StepObserver):
    """This detector reports a batch that is overwritten before or during its step."""

    name, part = "loader checks", "loaders"

    def is_idle(self, loops: Collection[LoopState]) -> bool:
        changes = [loop.memory(_Changes) for loop in loops]
        is_busy = any(each.wants_check or each.findings for each in changes)
        return not is_busy and all(loop.schedule.steps > _LOOK_AHEAD_STEPS for loop in loops)

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        if loop.schedule.steps > _LOOK_AHEAD_STEPS:
            return
        changes = loop.memory(_Changes)
        waiting, changes.waiting = changes.waiting, []
        handed_over = {id(each) for _, each in fields_in(graph_of_batch(batch))} if waiting else ()
        for field, tensor, sample in waiting:
            with memory.plain_torch():
                if id(tensor) in handed_over and not same_bits(sample, sample_of(tensor)):
                    self._count(loop, _LOOK_AHEAD, field, ())
                    return

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> bool:
        return loop.memory(_Changes).wants_check

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        changes, traced = loop.memory(_Changes), result.operator_trace
        changes.wants_check = False
        read = [path for path in result.changed_fields if traced is None or path in traced.read]
        if read:
            stack = traced.first_reads.get(read[0]) if traced else None
            self._count(
                loop, _DURING_STEP, read[0], (stacks.site_of("read", stack),) if stack else ()
            )
            changes.wants_check = changes.hits[_DURING_STEP] < _REPEATS

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> list[Found] | None:
        if not (changes := loop.memory(_Changes)).findings:
            return None
        findings, changes.findings = changes.findings, []
        return [Found(finding, loop, step) for finding in findings]

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Sample the values of the prefetched batch, if it reuses the previous one's memory.

        Most loaders hand over new memory each time, and so cost no sync.
        """
        if loop.schedule.steps > _LOOK_AHEAD_STEPS or (ahead := step.adapter.next_batch()) is None:
            return
        changes = loop.memory(_Changes)
        with memory.plain_torch():
            for field, tensor in fields_in(graph_of_batch(ahead)):
                if (span := addresses_of(tensor)) and changes.addresses.get(field) == span:
                    changes.waiting.append((field, tensor, sample_of(tensor)))
                changes.addresses[field] = span

    def _count(
        self, loop: LoopState, how: tuple[str, str, str], field: str, sites: tuple[Site, ...]
    ) -> None:
        changes, (message, fix, seen_in) = loop.memory(_Changes), how
        changes.hits[how] += 1
        if changes.hits[how] == _REPEATS:
            replays = [{"name": seen_in, "wrong": _REPEATS, "runs": _REPEATS}]
            finding = Finding(
                kind="batch-overwritten",
                message=message.format(field),
                fix=fix,
                sites=(*loader_site(loop.adapter.loader()), *sites),
                evidence={"field": field, "replays": replays},
            )
            changes.findings.append(finding)


def loader_site(loader: Any) -> tuple[Site, ...]:
    """Return the line at which the user's generator is paused, or else the loader's `__next__`.

    The result is a tuple of one site, or is empty if that code is not the user's.
    """
    while inspect.isgenerator(getattr(loader, "gi_yieldfrom", None)):
        loader = loader.gi_yieldfrom
    if (frame := getattr(loader, "gi_frame", None)) is not None:
        code, line = frame.f_code, frame.f_lineno
    elif (code := getattr(getattr(type(loader), "__next__", None), "__code__", None)) is not None:
        line = code.co_firstlineno
    else:
        return ()
    if not stacks.is_users(code.co_filename):
        return ()
    return (stacks.site_of("handed over", [Frame(code.co_filename, line, code.co_name)]),)
