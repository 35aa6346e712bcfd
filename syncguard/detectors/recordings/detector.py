"""Records the CUDA calls of a loop's real iterations, and reports the races that they prove."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import no_collections
from syncguard.cuda import layout_trials, streams
from syncguard.cuda.recorder import Wish, recorder
from syncguard.cuda.recording import Recording
from syncguard.detectors.recordings import host_waits, indices, messages, other_process
from syncguard.detectors.recordings.checkpoints import TornCheckpoints
from syncguard.detectors.recordings.host_accesses import HostAccesses
from syncguard.detectors.recordings.host_reads import HostReads
from syncguard.detectors.recordings.stretches import OPENING, WINDOW, Stretches
from syncguard.detectors.recordings.suspects import Suspects, find_suspects
from syncguard.detectors.recordings.verdicts import Verdict, Verdicts
from syncguard.detectors.recordings.window import Iteration, Window
from syncguard.findings import Finding
from syncguard.replay.plan import Wait
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import CheckResult, Found, Hints
from syncguard.runtime.run import Run
from syncguard.state import memory
from syncguard.state.batch import addresses_of, graph_of_batch

_SYNCS_FROM_STEPS, _SYNCS_BY_STEP = 3, 12
_PRICED_STEPS, _TIMED_FROM_STEP = 2, 4
"""A host sync's cost is estimated from `_PRICED_STEPS` recorded steps, once the loop has run
`_TIMED_FROM_STEP` steps. A loop's first step is too slow to be used.
"""
_HISTORY_ENTRIES_A_CALL = 3
_MOST_LISTED = 50
_ANALYSING = "Looking for races in the recording of the latest iterations."
_OVERFLOW = "real iterations that overflowed the recorder's buffer"
_NO_HISTORY = "the allocator's blocks, whose history is the program's or is not kept"
_HISTORY_IS_OFF = "proofs of races between streams, since the allocator's history does not fit"
_UNTESTED = "proofs from kernels' arguments, just before a profiler started"
_MISREAD = "proofs from the arguments of {} kernels, which this torch lays out in another way"
_NO_ARGUMENTS = "kernels' arguments in real iterations, which need a driver for CUDA 12.4"
_NO_HOST_ACCESSES = "CPU operators on pinned memory outside replays, which need torch 2.9"


class _Seen:
    """`_Seen` holds a loop's recording schedule, and the hints that its recordings give checks."""

    def __init__(self, loop: LoopState) -> None:
        self.stretches = Stretches(loop.account)
        self.foreign = other_process.ForeignBatches()
        self.has_listed_syncs = self.is_not_replayed = self.wants_check = False
        self.is_cleared = self.is_unsafe_to_delay = False
        self.late_lines: set[Hashable] = set()
        self.early_lines: set[Hashable] = set()


class RecordingDetector(StepObserver):
    """This detector records real iterations, reports the races they prove, and guides checks."""

    name, part = "recordings of real iterations", "recordings"

    def __init__(self) -> None:
        self._window: Window | None = None
        self._host: HostAccesses | None = None
        self._reads: HostReads | None = None
        self._checkpoints: TornCheckpoints | None = None
        self._verdicts = Verdicts()
        self._is_in_step = False

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run, self._launches_block = run, streams.launches_block()
        self._follow_budget(loop)

    def _follow_budget(self, loop: LoopState) -> None:
        if not (loop.adapter.has_real_steps and torch.cuda.is_initialized()):
            return
        records = loop.memory(_Seen).stretches.records
        if self._window is not None and not (records and self._is_current(self._window)):
            self._analyse(self._window, is_last=True)
            self._window = None
            self._record_host(False)
        recorder.want(self, Wish.RECORDING if records else Wish.NOTHING)
        if records and self._window is None:
            if recorder.is_on:
                self._window = Window(loop)
            else:
                self._run.publisher.note_limit(f"real iterations, since {recorder.obstacle}")

    @staticmethod
    def _is_current(window: Window) -> bool:
        return recorder.is_on and window.stretch == recorder.stretch

    def _record_host(self, is_wanted: bool) -> None:
        if is_wanted:
            self._reads = self._reads or HostReads()
        elif self._reads is not None:
            self._reads.close()
            self._reads = None
        if is_wanted and not torch_private.HAS_GET_KERNEL:  # the other way slows the GPU's too
            self._run.publisher.note_limit(_NO_HOST_ACCESSES)
        elif is_wanted and self._host is None:
            self._host = HostAccesses()
        elif not is_wanted and self._host is not None:
            self._host.close()
            self._host = None

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> bool:
        self._follow_budget(loop)
        self._checkpoints = self._checkpoints or TornCheckpoints()
        self._checkpoints.note_boundary()
        seen = loop.memory(_Seen)
        wants_check, seen.wants_check = seen.wants_check, False
        return wants_check

    def _torn_checkpoints(self, loop: LoopState, step: Step, is_last: bool = False) -> list[Found]:
        findings = self._checkpoints.take_findings(is_last) if self._checkpoints is not None else ()
        return [Found(finding, loop, step) for finding in findings]

    def hints(self, loop: LoopState) -> Hints:
        seen, is_young = loop.memory(_Seen), loop.schedule.steps < _TIMED_FROM_STEP
        waits = None if is_young and self._window else partial(self._real_waits, loop)
        lines = seen.late_lines, seen.early_lines
        return Hints(seen.is_cleared, *lines, seen.is_unsafe_to_delay, waits)

    def _real_waits(self, loop: LoopState) -> dict[Hashable, list[Wait]]:
        """Return the host syncs of recent real steps, by line.

        The latest step is read only to see what follows the syncs of the one before it.
        """
        window, count = self._window, min(_PRICED_STEPS + 1, loop.schedule.steps - 2)
        latest = list(window.iterations)[-count:-1] if window else []
        own = [each.serial for each in latest if each.loop is loop]
        timeline = window.read(iterations=count) if window and own else None
        return host_waits.by_line(timeline, own) if timeline else {}

    def before_sync(self, loop: LoopState) -> None:
        if self._window is not None:
            self._window.pause()
            self._analyse(self._window)

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> list[Finding]:
        """Drop the suspects that a check has cleared, and return findings for recorded host syncs.

        They are returned now so that they and the check's host syncs make one table.
        """
        loop.memory(_Seen).is_not_replayed = bool(result.skipped) and not result.may_pass_soon
        self._verdicts.clear(result.harmless_lines)
        self._list_unconfirmed()
        return self._unlisted_syncs(loop)

    def _unlisted_syncs(self, loop: LoopState) -> list[Finding]:
        seen, window = loop.memory(_Seen), self._window
        serials = [each.serial for each in window.iterations if each.loop is loop] if window else []
        if "host-syncs" in self._run.options.disable:
            return []
        if window is None or seen.has_listed_syncs or len(serials) < _SYNCS_FROM_STEPS:
            return []
        seen.has_listed_syncs = True
        if (timeline := window.read()) is None:
            return []
        seconds = loop.schedule.step_seconds
        return host_waits.recurring(timeline, serials, seen.is_not_replayed, seconds)

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> list[Found]:
        found = self._torn_checkpoints(loop, step)
        if (window := self._window) is None:
            return found
        found += self._released()
        iteration, seen = window.start_step(loop, step), loop.memory(_Seen)
        self._is_in_step = True
        is_opening = seen.stretches.iterations < OPENING
        if (is_opening or window.has_several_streams) and step.adapter.hands_over_device_memory():
            tensors = {}
            for path, tensor in graph_of_batch(batch).tensors:
                if tensor.is_cuda and tensor.numel() and (addresses := addresses_of(tensor)):
                    tensors[path], iteration.fields[path] = tensor, addresses
            if is_opening and loop.coordinator.size == 1:
                with memory.plain_torch():
                    for refill in seen.foreign.refills(iteration.serial, tensors):
                        self._look_at_refill(window, iteration, refill)
        return found

    def _look_at_refill(
        self, window: Window, iteration: Iteration, refill: other_process.Refill
    ) -> None:
        timeline = window.read(iterations=refill.later - refill.earlier + 1)
        if timeline and (read := other_process.unreleased_read(refill, timeline)) is not None:
            loader = iteration.loop.adapter.loader()
            finding = messages.refill_finding(refill.field, timeline.site("read", read), loader)
            self._verdicts.hold(Verdict(finding, iteration))

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> list[Found]:
        seen, window, found = loop.memory(_Seen), self._window, []
        if self._checkpoints is not None:
            self._checkpoints.note_boundary()
        if window is not None and self._is_in_step and self._is_current(window):
            self._account(window, window.end_step(), seen)
            if seen.stretches.iterations == _SYNCS_BY_STEP:
                found = [Found(sync, loop, step) for sync in self._unlisted_syncs(loop)]
            found += self._released()
        else:
            seen.is_cleared = False
        self._is_in_step = False
        seen.stretches.count(loop.schedule.step_seconds)
        if window is not None and not seen.stretches.records:
            self._run.publisher.note_thinned("recordings")
        return found

    def _account(self, window: Window, iteration: Iteration, seen: _Seen) -> None:
        loop, before, now = iteration.loop, iteration.before, window.now
        calls, operators = now.calls - before.calls, 0
        if self._host is not None:
            operators, self._host.calls = self._host.calls, 0
        waited_s = (now.waited_ns - before.waited_ns) / 1e9
        exposed = now.exposed_calls - before.exposed_calls
        cost = seen.stretches.recorded(calls, exposed, operators, waited_s)
        self._run.meter.charge(Activity.RECORDINGS, cost)
        is_new = window.has_news and now.stream_switches + now.downloads > (
            before.stream_switches + before.downloads
        )
        if is_new and seen.stretches.iterations >= OPENING and loop.schedule.may_add_check:
            seen.wants_check = not seen.is_not_replayed
        if self._analyse(window):
            saw_cuda = calls > 2 and not self._launches_block  # two are the step's own marks
            self._run.publisher.count_watched(loop, saw_cuda)
        recorder.history.make_room(WINDOW * _HISTORY_ENTRIES_A_CALL * calls)
        self._record_host(window.has_downloads or self._verdicts.wants_host_lines)
        seen.is_cleared = not (seen.late_lines or window.has_downloads or seen.wants_check)

    def _analyse(self, window: Window, is_last: bool = False) -> bool:
        """Look for races in the latest recorded iterations, if an analysis is due.

        Return False if the recorder's buffer has overflowed and lost them.
        """
        if not window.iterations:
            return True
        if not (window.needs_analysis(is_last) or self._verdicts.wants_host_lines):
            return True
        started, seen = time.perf_counter(), window.iterations[-1].loop.memory(_Seen)
        announcing = self._run.publisher.announcing(_ANALYSING)
        # An analysis makes many small objects, which would bring on full collections.
        with self._run.meter.timing(Activity.CHECKS), announcing, no_collections():
            is_whole = self._look_for_races(window, seen)
        seen.stretches.analysed(time.perf_counter() - started)
        return is_whole

    def _look_for_races(self, window: Window, seen: _Seen) -> bool:
        publisher, several = self._run.publisher, window.has_several_streams
        if (timeline := window.read(with_memory=several)) is None:
            publisher.note_limit(_OVERFLOW)
            return False
        if several and timeline.recording.memory is None:
            publisher.note_limit(_NO_HISTORY)
        if several and not recorder.reads_arguments:
            publisher.note_limit(_NO_ARGUMENTS)
        suspects = self._suspects_in(timeline.recording, several)
        if not suspects.fits_history:
            publisher.note_limit(_HISTORY_IS_OFF)
        late_lines, early_lines = self._verdicts.add(suspects.pairs, timeline, window)
        seen.late_lines |= late_lines
        seen.early_lines |= early_lines
        seen.is_unsafe_to_delay |= any(
            timeline.is_in_step(each.late)
            and indices.may_feed_a_bad_index(each, timeline.recording)
            for each in suspects.pairs
        )
        self._list_unconfirmed()
        return True

    def _suspects_in(self, recording: Recording, reads_kernels: bool) -> Suspects:
        """Return a recording's suspects, with no proof that rests on a misread kernel argument.

        The argument layouts of torch's kernels are tested only once a proof may rest on them.
        """
        suspects = find_suspects(recording, reads_kernels)
        if not suspects.needs_layouts:
            return suspects
        if not recorder.is_on:
            self._run.publisher.note_limit(_UNTESTED)
            pairs = [each._replace(is_proven=False) for each in suspects.pairs]
            return suspects._replace(pairs=pairs)
        if not (misread := layout_trials.misread_families()):
            return suspects
        self._run.publisher.note_limit(_MISREAD.format(", ".join(sorted(misread))))
        return find_suspects(replace(recording, misread_families=misread), reads_kernels)

    def _list_unconfirmed(self) -> None:
        coverage, pairs = self._run.publisher.report._coverage, self._verdicts.unconfirmed
        coverage.suspects, coverage.suspect_lines = len(pairs), pairs[:_MOST_LISTED]

    def _released(self, everything: bool = False) -> list[Found]:
        verdicts = self._verdicts.release(everything)
        return [Found(finding, when.loop, when.step) for finding, when, *_ in verdicts]

    def end_loop(self, loops: list[LoopState]) -> list[Found]:
        window, step, found = self._window, self._run.step, []
        if window is not None and self._is_current(window):
            window.pause()
            self._analyse(window, is_last=True)
            if step is not None:
                for loop in self._run.loops.values():
                    found += [Found(sync, loop, step) for sync in self._unlisted_syncs(loop)]
        if step is not None:
            found += self._released(everything=True)
            found += self._torn_checkpoints(loops[0], step, is_last=True)
        return found

    def close(self, gpu_idle: bool) -> None:
        self._window, self._is_in_step = None, False
        vars(self).pop("_run", None)  # or a cycle would keep the latest step
        self._record_host(False)
        if self._checkpoints is not None:
            self._checkpoints.close()
            self._checkpoints = None
        recorder.leave(self)
