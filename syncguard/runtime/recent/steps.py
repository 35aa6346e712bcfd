"""Keeps on the host the batches and weights that another process needs to retry a recent step."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from syncguard.base import layers, torch_private
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent.samples import Samples, tracker
from syncguard.runtime.recent.step_history import History
from syncguard.runtime.recent.weight_backup import WeightBackup
from syncguard.state.object_graph import ObjectGraph


class RecentSteps:
    """`RecentSteps` holds a run's latest batches and one copy of its weights, for detectors.

    Time is divided into turns. A batch's turn lasts until the next one's, so that it takes in the
    hooks and the metrics that follow its step.
    """

    def __init__(self) -> None:
        self.weights = WeightBackup()
        self.layers: dict[int, str] = {}
        """This maps the id of each module to its path."""
        self.tensor_names: dict[int, str] = {}
        """This maps the id of each tensor to its path."""
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.history: History | None = None
        """This is the history of recent steps. It is None if no detector needs copies, or if
        keeping them has failed."""
        self.serial = 0
        """This is the serial of the latest turn."""
        self.samples: Samples | None = None
        """The latest batch came from these samples of a dataset."""
        self.autocast: torch.dtype | None = None
        self.is_told_of_progress = False
        """This is true while a detector tracks which turns the GPU has finished, and drops them
        from the history itself."""

    def open(self) -> None:
        """Start a new history on the weights' device."""
        device = self.weights.device or torch.device("cpu")
        self.history, self.serial = History(device), 0
        is_on = torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if is_on else None

    def note_names(self, graph: ObjectGraph) -> None:
        """Store the paths of a graph's modules and tensors, and its optimizers and generators."""
        self.layers, self.tensor_names = graph.layers, graph.tensor_names
        self.optimizers = [weakref.ref(optimizer) for optimizer in graph.optimizers]
        if self.history is not None:
            self.history.follow(graph.generators)

    @property
    def may_be_retried(self) -> bool:
        """Return whether a step can fail in a way that a retry explains: a GPU fault or a NaN."""
        return self.weights.device is not None or bool(self.optimizers)

    def add(self, loop: LoopState, step: Step, batch: Any, is_due: bool) -> None:
        """Begin a batch's turn: advance the serial, find its samples, and add it to the history.

        `is_due` says that the batch's step is about to be checked.
        """
        self.serial, self.samples = self.serial + 1, tracker.claim(batch)
        if self.history is None:
            return
        backup, adapter = None, step.adapter
        may_train = adapter.loop == "train" or adapter.guesses_loop
        is_wanted = self.weights.device is not None or (may_train and self.optimizers)
        if is_wanted and adapter.has_step_function and not torch_private.is_profiling():
            source = loop, tracker.has_seen_shared_memory  # such batches are always copied
            backup = self.history.backups.keep(batch, source, loop.schedule.step_seconds, is_due)
        self.history.add(self.serial, step, backup, self.weights.own_modules, self.samples)
        if not self.is_told_of_progress:
            self.history.forget(before=self.serial)

    def running_layer(self) -> str:
        """Return the path of the module whose forward pass this thread is in."""
        return self.layers.get(layers.running_module(), "")

    def clear(self) -> None:
        """Drop the history, the weights' copy and every reference to the model."""
        self.weights, self.history, self.samples = WeightBackup(), None, None
        self.layers, self.tensor_names, self.optimizers = {}, {}, []
