"""Writes digests of each training step's inputs, and the step's loss, to the run's journal."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from syncguard.cuda.readings import Readings
from syncguard.detectors.journaling import surroundings
from syncguard.detectors.journaling.epochs import EpochOrders
from syncguard.journal import entries, files, thinning
from syncguard.journal.thinning import Batch, DigestSpan, Inputs
from syncguard.runtime import digests
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run

_MOST_NAMED_TENSORS, _MOST_RATES, _MOST_STATES = 4096, 4, 256
_EARLY_STEPS, _STEPS_BETWEEN_STATES = 64, 256  # a digest of the state costs about half a step
_OPENING = 32
"""This many of a run's first batches have their inputs digested, whatever that costs."""
_FOLDED_TOGETHER, _LONG_STEP_S = 16, 0.1
"""Steps of up to `_LONG_STEP_S` seconds enter the journal `_FOLDED_TOGETHER` batches at a time.
That is cheaper, since all but the first find the CPU's caches warm.
"""
_REPEATS = (
    "From step {}, this resumed run takes its samples in the order of the epoch that began at "
    "step {}. To shuffle anew, save the sampler's generator in the checkpoint, or seed it by epoch."
)


class _Kept:
    """`_Kept` holds the journal's counters and unwritten entries for one loop in one run."""

    def __init__(self, number: int, loop: LoopState, is_resumed: bool) -> None:
        self.number, self.span = number, DigestSpan(number)
        self.epochs = EpochOrders(loop.epoch_orders, is_resumed)
        self.step, self.micro_batch = -1, 0
        self.states, self.latest_state = 0, 0
        self.has_loss = False
        self.batches, self.stride = 0, 1
        self.inputs_s = math.inf
        """This is the shortest time, in seconds, that digesting one batch's inputs has taken."""
        self.fetched: Inputs | None = None
        self.running: Batch | None = None

    def micro_batch_of(self, step: Step) -> int:
        """Return the index of the coming batch among those with the same step number.

        It is above 0 under gradient accumulation, for example.
        """
        return self.micro_batch + 1 if step.number == self.step else 0


def _wants_inputs(kept: _Kept, step: Step) -> bool:
    """Return whether to digest a batch's inputs.

    An epoch's first batch is exempt from the time budget, since runs resume there.
    """
    is_sure = kept.batches < _OPENING or step.batch_index == 0
    is_paid = is_sure or thinning.has_inputs(step.number, kept.step, kept.stride)
    return is_paid and thinning.is_kept(step.number, kept.micro_batch_of(step), kept.step)


class JournalKeeper(StepObserver):
    """This observer writes the journal. It adds no sync, so GPU digests arrive steps later."""

    name, part = "journals", "journal"

    def __init__(self) -> None:
        self._readings = Readings()
        self._loops: dict[LoopState, _Kept] = {}
        self._writer: files.Writer | None = None
        self._early: list[entries.Entry] = []

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run

    def _kept_for(self, loop: LoopState, step: Step) -> _Kept | None:
        if loop in self._loops:
            return self._loops[loop]
        if loop.may_train and step.adapter.has_step_function and self._run.dirpath is not None:
            is_resumed = not loop.has_run and step.number > 1
            if is_resumed:
                self._recall_epochs(loop)
            self._loops[loop] = _Kept(len(self._loops), loop, is_resumed)
        return self._loops.get(loop)

    def _recall_epochs(self, loop: LoopState) -> None:
        """Load the digests of earlier epochs' sample orders from the previous run's journal.

        A checkpoint may lack them.
        """
        assert self._run.dirpath is not None
        with suppress(files.JournalError):
            earlier = files.latest_of(self._run.dirpath, self._run.rank)
            for each in earlier.entries if earlier else ():
                if isinstance(each, entries.EpochOrder) and each.loop == len(self._loops):
                    loop.epoch_orders.setdefault(each.step, each.digest)

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Digest a batch just after its fetch, if its inputs are wanted for the journal.

        It is still on the host then, and no hook has drawn random numbers for it.
        """
        kept = self._kept_for(loop, step) if step.adapter.moves_batches else None
        if kept is not None and kept.running is None:  # or the step is moving data of its own
            kept.fetched = self._inputs_of(batch, kept) if _wants_inputs(kept, step) else None

    def _inputs_of(self, batch: Any, kept: _Kept) -> Inputs:
        with self._run.meter.timing(Activity.JOURNAL):
            started, generators = time.perf_counter(), surroundings.generator_states()
            twice = time.perf_counter() - started  # the generators are read again after the step
            inputs = Inputs(digests.of_batch(batch, self._readings), generators)
            inputs.is_partial = not digests.covers_batch(batch)
            kept.inputs_s = min(kept.inputs_s, time.perf_counter() - started + twice)
        return inputs

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        if (kept := self._kept_for(loop, step)) is None:
            return
        inputs, kept.fetched = kept.fetched, None
        if inputs is None and _wants_inputs(kept, step):
            inputs = self._inputs_of(batch, kept)
        micro_batch = kept.micro_batch_of(step)
        is_kept = thinning.is_kept(step.number, micro_batch, kept.step)
        kept.step, kept.micro_batch, kept.batches = step.number, micro_batch, kept.batches + 1
        if self._wants_state(kept, step):
            with self._run.meter.timing(Activity.JOURNAL):
                self._note_state(kept, loop, step)
        if inputs is not None:
            self._add_settings(inputs, loop)
            self._fit_to_budget(kept, loop)
        origin = self._run.recent.samples
        order = None if origin is None or origin.indices is None else origin.digest()
        kept.running = Batch(step.number, micro_batch, step.batch_index, is_kept, order, inputs)
        if origin is not None and kept.epochs.wants(step.batch_index):
            indices = origin.plain_indices
            if indices and (epoch := kept.epochs.add(step.number, step.batch_index, indices)):
                self._note_epoch(kept, *epoch)

    @staticmethod
    def _add_settings(inputs: Inputs, loop: LoopState) -> None:
        settings = loop.model.hyperparameters()
        rates = [value for name, value in settings.items() if name.partition(" ")[0] == "lr"]
        inputs.hyperparameters = digests.of_plain([*settings.values()])
        inputs.learning_rates = [rate for rate in rates[:_MOST_RATES] if isinstance(rate, float)]

    def _fit_to_budget(self, kept: _Kept, loop: LoopState) -> None:
        kept.stride = thinning.stride_for(kept.inputs_s, loop.allowance(Activity.JOURNAL))
        if kept.stride > 1 and kept.batches > _OPENING:
            self._run.publisher.note_thinned("the journal's digests of batches")

    @staticmethod
    def _wants_state(kept: _Kept, step: Step) -> bool:
        """Return whether to digest the weights and the optimizer's state before this step.

        That is done at a run's first step and at some epochs' starts, where runs resume. In a loop
        with no loss it is also done at each step whose number is a power of two.
        """
        if not kept.states or kept.micro_batch or kept.states >= _MOST_STATES:
            return not kept.states
        is_rested = step.number - kept.latest_state >= _STEPS_BETWEEN_STATES
        if step.batch_index == 0 and (is_rested or step.number < _EARLY_STEPS):
            return True
        return not kept.has_loss and step.number.bit_count() == 1

    def _note_state(self, kept: _Kept, loop: LoopState, step: Step) -> None:
        model, is_first = loop.model, not kept.states
        kept.states, kept.latest_state = kept.states + 1, step.number
        parts = {
            entries.WEIGHTS: model.weights(with_buffers=True),
            entries.OPTIMIZER_STATE: model.optimizer_state(model.optimizers(), model.weights()),
        }
        taken = {name: digests.of_weights(part, self._readings) for name, part in parts.items()}
        state = entries.State(kept.number, step.number, step.batch_index, {}, is_first=is_first)
        state.is_partial = not digests.covers_weights(parts[entries.WEIGHTS])
        state.hyperparameters = model.hyperparameters() if is_first else {}

        def arrived() -> None:
            for whole, part in taken.items():
                known = {name: each for name, each in part.items() if each is not None}
                if known or not part:
                    state.digests[whole] = digests.of_plain(sorted(known.values()))
                state.digests.update([*known.items()][: _MOST_NAMED_TENSORS * is_first])
            self._early.append(state)

        self._readings.then(arrived)

    def _note_epoch(self, kept: _Kept, start: int, digest: int) -> None:
        self._readings.then(
            partial(self._early.append, entries.EpochOrder(kept.number, start, digest))
        )
        if (earlier := kept.epochs.repeated_by(start, digest)) is not None and self._run.rank == 0:
            self._run.publisher.note(_REPEATS.format(start, earlier), aloud=True)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if (kept := self._loops.get(loop)) is None or (running := kept.running) is None:
            return
        kept.running = None
        if step.adapter.loop != "train":
            del self._loops[loop]
            self._readings.then(partial(self._forget_loop, kept.number))
            return
        if (inputs := running.inputs) is not None:
            before, after = inputs.generators, surroundings.generator_states()
            inputs.generators = {
                name: now for name, now in after.items() if before.get(name, now) != now
            }
        fold = partial(self._fold, kept, running, loop.coordinator.size)
        kept.has_loss |= step.loss is not None
        if step.loss is None:
            self._readings.then(fold)
        else:
            self._readings.await_number(step.loss, fold)
        if not kept.batches % _FOLDED_TOGETHER or loop.schedule.step_seconds > _LONG_STEP_S:
            self._readings.deliver()

    def _forget_loop(self, number: int) -> None:
        self._early = [each for each in self._early if each.loop != number]

    def _fold(self, kept: _Kept, batch: Batch, ranks: int, loss: Sequence[float] = ()) -> None:
        """Add a finished batch to the journal, whose file is made only for a run that trains."""
        if self._writer is None:
            assert self._run.dirpath is not None
            settings = surroundings.settings(ranks)
            header = entries.Header(entries.FORMAT, self._run.rank, ranks, time.time(), settings)
            self._writer = files.Writer(self._run.dirpath, header)
        batch.loss = loss[0] if loss else None
        kept.span.add(batch)
        self._write(kept.span.take() if batch.is_kept else None)

    def _write(self, steps: entries.Steps | None) -> None:
        assert self._writer is not None
        early, self._early = self._early, []
        for entry in early if steps is None else (*early, steps):
            self._writer.add(entry)

    def end_loop(self, loops: list[LoopState]) -> None:
        if any(loop in self._loops for loop in loops):
            self._run.wait_for_gpu()

    def close(self, gpu_idle: bool) -> None:
        try:
            self._readings.deliver()
            if self._writer is not None:
                for kept in self._loops.values():
                    self._write(kept.span.take())
                self._writer.write()
        finally:
            self._readings.close()
            self._loops, self._writer, self._early = {}, None, []
            vars(self).pop("_run", None)
