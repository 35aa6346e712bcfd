"""Keeps a guard's latest recorded iterations, and decides when they are worth analysing."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field

from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.recorder import Totals, recorder
from syncguard.detectors.recordings.stretches import WINDOW
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState

_serials, _loop_numbers = itertools.count(1), itertools.count(1)


def _number_of(loop: LoopState) -> int:
    """Return a new number by which the recorder tells a loop's patterns of calls from others'.

    The loop's `id` would not do, since it may be reused.
    """
    return next(_loop_numbers)


@dataclass(slots=True)
class Iteration:
    """An `Iteration` runs from the end of one step to the end of the next."""

    serial: int
    before: Totals
    """These are the recorder's running counts, of CUDA calls and the like, as the iteration
    began.
    """
    loop: LoopState
    step: Step
    fields: dict[str, range] = field(default_factory=dict)
    """This maps the name of each GPU tensor in the step's batch to its addresses."""


class Window:
    """A `Window` holds the latest iterations of one unbroken stretch of recording."""

    def __init__(self, loop: LoopState) -> None:
        self.stretch = recorder.stretch
        self.iterations: deque[Iteration] = deque(maxlen=WINDOW)
        self._loop = loop.memory(_number_of)
        self.now = self._ended = self._first = recorder.mark(Kind.STEP_END, self._loop, 0)
        self._patterns = self.now.new_patterns
        self._steps_to_second_look: int | None = None

    def start_step(self, loop: LoopState, step: Step) -> Iteration:
        self.iterations.append(iteration := Iteration(next(_serials), self._ended, loop, step))
        self._first, self._loop = self.iterations[0].before, loop.memory(_number_of)
        self.now = recorder.mark(Kind.STEP_START, self._loop, iteration.serial)
        return iteration

    def end_step(self) -> Iteration:
        iteration = self.iterations[-1]
        self.now = self._ended = recorder.mark(Kind.STEP_END, self._loop, iteration.serial)
        if self._steps_to_second_look:
            self._steps_to_second_look -= 1
        return iteration

    def pause(self) -> None:
        """Record that a check starts between two steps, before its sync makes the GPU idle."""
        self.now = recorder.mark(Kind.CHECK, self._loop, 0)

    @property
    def has_several_streams(self) -> bool:
        return self.now.stream_switches > self._first.stream_switches

    @property
    def has_downloads(self) -> bool:
        return self.now.downloads > self._first.downloads

    @property
    def has_news(self) -> bool:
        """Return whether a pattern of calls has occurred that has not been analysed yet."""
        return self.now.new_patterns > self._patterns

    def needs_analysis(self, is_last: bool = False) -> bool:
        """Return whether to analyse the window now, and count that analysis as done.

        A new pattern of calls is analysed at once, and again when the window also holds the later
        steps that it could race with.
        """
        if self.has_news:
            self._patterns, self._steps_to_second_look = self.now.new_patterns, WINDOW - 2
        elif self._steps_to_second_look == 0 or (is_last and self._steps_to_second_look):
            self._steps_to_second_look = None
        else:
            return False
        has_changes = self.now.changed_sources > self._first.changed_sources
        has_graphs = self.now.backward_graphs > self._first.backward_graphs
        return self.has_several_streams or self.has_downloads or has_changes or has_graphs

    def read(self, with_memory: bool = False, iterations: int = WINDOW) -> Timeline | None:
        """Return a `Timeline` of the latest iterations that the recorder still has, or None."""
        recent = list(self.iterations)[-iterations:]
        frameworks = {
            name for iteration in recent for name in iteration.loop.adapter.profile.packages
        }
        for start in [iteration.before for iteration in recent] or [self._first]:
            if (recording := recorder.read(start.position, with_memory)) is not None:
                return Timeline(recording, frameworks)
        return None
