"""This module finds out which weights a rank shares with which other ranks.

A weight counts as a replica only on evidence: DDP manages it, or the program all-reduces its
gradient. Equal values are no evidence, since shards and experts can start from one seed.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from syncguard.base import stacks, torch_private
from syncguard.base.process import is_replaying
from syncguard.base.stacks import Stack
from syncguard.cuda.bounds import Arguments
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.runtime.model import Model
from syncguard.state import memory

_ALL_REDUCE = "c10d::allreduce_"
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")
"""These modules of torch have the comm hooks that give every rank the same gradients."""


@dataclass
class Replicas:
    """A `Replicas` holds this rank's weights that should be equal across one process group."""

    group: Any
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    wrappers: dict[str, DistributedDataParallel] = field(default_factory=dict)
    """This maps the name of each weight that DDP manages to its wrapper."""


class _AllReduce(NamedTuple):
    """An `_AllReduce` records an all-reduced range of a storage, and the call's group and stack."""

    storage: StorageWeakRef
    """This refers to the storage that was all-reduced. A weak reference keeps a later storage from
    being taken for this one once it is freed.
    """
    start: int
    stop: int
    group: Any
    stack: Stack


class ReplicaFinder:
    """A `ReplicaFinder` follows a loop's optimizers and first all-reduces, to find the replicas."""

    def __init__(self) -> None:
        self.optimizer_steps = 0
        self.turns: dict[int, int] = {}
        """This maps each weight's id to the number of tensors all-reduced before its gradient."""
        self.stack: Stack = ()
        """This is the stack of the first call seen in which the program all-reduces a gradient."""
        self._groups: dict[int, Any] = {}
        self._local: set[int] = set()
        self._wrappers: list[DistributedDataParallel] = []
        self._calls: list[_AllReduce] = []
        self._hook, self._overrides = ExitStack(), ExitStack()
        self.is_following = False

    def follow(self, model: Model, heeds_no_sync: bool) -> None:
        """Start watching optimizer steps and all-reduce calls, until `stop` is called.

        `heeds_no_sync` is False under Lightning's manual optimization, which only looks like
        `no_sync`.
        """
        self.is_following, wrappers = True, wrappers_in(model)
        self._wrappers = wrappers if heeds_no_sync else []
        self._hook.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
        managed = {weight for ddp in wrappers for weight in torch_private.managed_by(ddp)}
        if not (self.optimizer_steps or managed.issuperset(_trained_weights(model).values())):
            for backend in ("CPU", "CUDA") if torch.cuda.is_initialized() else ("CPU",):
                self._overrides.callback(Overrides(self._note, [_ALL_REDUCE], backend).close)

    def stop_noting_reductions(self) -> None:
        self._overrides.close()
        self._calls.clear()

    def stop(self) -> None:
        self.stop_noting_reductions()
        self._hook.close()
        self.is_following, self._wrappers = False, []

    def find(self, model: Model) -> dict[str, Replicas]:
        """Return the model's replicated weights, keyed by the name of their process group."""
        managed = {
            weight: ddp
            for ddp in wrappers_in(model)
            if id(ddp) not in self._local and _averages_gradients(ddp)
            for weight in torch_private.managed_by(ddp)
        }
        found: dict[str, Replicas] = {}
        for name, weight in _trained_weights(model).items():
            ddp = managed.get(weight)
            group = self._groups.get(id(weight)) if ddp is None else ddp.process_group
            if group is not None and dist.get_world_size(group) > 1:
                replicas = found.setdefault(torch_private.name_of_group(group), Replicas(group))
                replicas.weights[name] = weight
                replicas.wrappers.update({} if ddp is None else {name: ddp})
        return found

    def _note(self, operator: str, args: Arguments, kernel: Kernel) -> Any:
        """Run an all-reduce, and record its tensors' memory ranges except in a replay."""
        for tensor in () if is_replaying() else args[0]:
            if memory.is_dense(tensor) and (storage := memory.storage_of(tensor)) is not None:
                place = StorageWeakRef(storage), *memory.extent(tensor)
                group = torch_private.unboxed(args[1], "ProcessGroup")
                self._calls.append(_AllReduce(*place, group, stacks.capture()))
        return kernel(*args)

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._look_at(optimizer)

    @torch_private.never_compiled
    def _look_at(self, optimizer: torch.optim.Optimizer) -> None:
        """Learn from an optimizer's step which of its weights are replicas.

        An update after a pass that stayed under `no_sync` is local SGD's, whose weights may differ.
        """
        if is_replaying():
            return
        self.optimizer_steps += 1
        unsynced = [
            ddp
            for ddp in self._wrappers
            if not ddp.require_forward_param_sync and id(ddp) not in self._local
        ]
        if unsynced or self._calls:
            weights = {weight for group in optimizer.param_groups for weight in group["params"]}
            self._local.update(
                id(ddp) for ddp in unsynced if not weights.isdisjoint(torch_private.managed_by(ddp))
            )
            self._match_gradients(weights)

    def _match_gradients(self, weights: set[torch.Tensor]) -> None:
        """Mark each weight whose gradient was all-reduced as replicated in that call's group."""
        turns = defaultdict(list)
        for turn, call in enumerate(self._calls):
            turns[call.storage].append(turn)
        for weight in weights:
            if (gradient := weight.grad) is None or not memory.is_dense(gradient):
                continue
            start, stop = memory.extent(gradient)
            for turn in turns[StorageWeakRef(gradient.untyped_storage())]:
                if (call := self._calls[turn]).start <= start and stop <= call.stop:
                    self._groups[id(weight)], self.turns[id(weight)] = call.group, turn
                    self.stack = self.stack or call.stack


def wrappers_in(model: Model) -> list[DistributedDataParallel]:
    return [module for _, module in model.modules() if isinstance(module, DistributedDataParallel)]


def _trained_weights(model: Model) -> dict[str, torch.Tensor]:
    """Return the model's weights that an optimizer updates, by name, except for shards.

    A DTensor is only a shard.
    """
    trained = {
        weight for group in model.groups() for weight in group["params"] if weight.requires_grad
    }
    weights = model.weights().items()
    return {
        name: weight for name, weight in weights if weight in trained and memory.is_dense(weight)
    }


def _averages_gradients(ddp: DistributedDataParallel) -> bool:
    """Return whether every comm hook of a wrapper is known to give all ranks equal gradients."""
    modules = (getattr(hook, "__module__", "") or "" for hook in torch_private.comm_hooks(ddp))
    return all(
        module.startswith("torch.") and module.endswith(_AVERAGING_HOOKS) for module in modules
    )
