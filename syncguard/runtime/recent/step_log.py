"""All that is kept on the host so that a recent step can be run again in another process."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from syncguard.base import layers, torch_private
from syncguard.options import Options
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent import samples
from syncguard.runtime.recent.step_history import History
from syncguard.runtime.recent.weight_backup import WeightBackup
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.snapshot import graph_from


class StepLog:
    """The crash detector keeps it for the length of a run, with or without a GPU."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Let go of every copy, and of the model."""
        self.weights = WeightBackup()
        self.layers: dict[int, str] = {}
        self.tensor_names: dict[int, str] = {}
        """Both by id."""
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.history: History | None = None
        self.serial = 0
        """Of the latest batch, or of the time between two."""

    def open(self, adapter: LoopAdapter, options: Options) -> None:
        """As a run starts, and again if CUDA starts only later."""
        weights, has_gpu = self.weights, torch.cuda.is_initialized()
        if weights.is_due or (has_gpu and weights.device is None):
            graph = graph_from(adapter.roots(), (), options.exclude, parks_tensors=False)
            devices = (tensor.device for _, tensor in graph.tensors if tensor.is_cuda)
            weights.device = next(devices, weights.device)
            self.note(graph, adapter.steps_so_far(), options, refreshes=True)
        if has_gpu and weights.device is None:
            weights.device = torch.device("cuda", torch.cuda.current_device())
        self.history, self.serial = History(weights.device or torch.device("cpu")), 0
        kind = "cuda" if has_gpu else "cpu"
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def note(self, graph: ObjectGraph, number: int, options: Options, refreshes: bool) -> None:
        """Copying the weights syncs, so it is done at the start of a run and at checks only."""
        self.layers, self.tensor_names = graph.layers, graph.tensor_names
        self.optimizers = [weakref.ref(each) for each in graph.optimizers]
        can_matter = torch.cuda.is_initialized() or graph.optimizers
        if refreshes and can_matter and options.retry_timeout_s is not None:
            self.weights.refresh(graph, number)

    def add(self, loop: LoopState, step: Step, batch: Any, is_due: bool) -> None:
        """`is_due`: the step is about to be checked."""
        assert self.history is not None
        self.serial += 1
        backup, seconds = None, loop.schedule.step_seconds
        may_train = step.adapter.loop == "train" or step.adapter.guesses_loop
        is_wanted = self.weights.device is not None or (may_train and self.optimizers)
        if is_wanted and step.adapter.has_step_function and not torch_private.is_profiling():
            source = loop, samples.tracker.has_seen_shared_memory  # such batches are always copied
            backup = self.history.backups.keep(batch, source, seconds, is_due)
        origin = samples.tracker.claim(batch)
        self.history.add(self.serial, step, backup, self.weights.own_modules, origin)

    def running_layer(self) -> str:
        return self.layers.get(layers.running_module(), "")
