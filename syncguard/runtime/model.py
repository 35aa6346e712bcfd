"""Gives detectors the modules and the optimizers that are reachable from a loop's step."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from syncguard.base import layers
from syncguard.state.object_graph import ObjectGraph


class Model:
    """A `Model` lists a step's modules and optimizers.

    It holds them weakly, so the job can free them.
    """

    def __init__(self, graph: ObjectGraph) -> None:
        names = [layers.name_of(graph.layers.get(id(each), "")) for each in graph.modules]
        self._modules = list(zip(names, map(weakref.ref, graph.modules), strict=True))
        self._optimizers = list(map(weakref.ref, graph.optimizers))

    def modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Yield each module with its path."""
        return ((name, module) for name, each in self._modules if (module := each()) is not None)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def groups(self) -> Iterator[dict[str, Any]]:
        """Yield the optimizers' parameter groups. A wrapper may have none of its own."""
        return (group for each in self.optimizers() for group in vars(each).get("param_groups", ()))

    def weights(self, with_buffers: bool = False) -> dict[str, torch.Tensor]:
        """Return the parameters by name. Those that only an optimizer holds are numbered."""
        names: dict[torch.Tensor, str] = {}
        for path, module in self.modules():
            buffers = module.named_buffers(path, recurse=False) if with_buffers else ()
            for name, tensor in (*module.named_parameters(path, recurse=False), *buffers):
                names.setdefault(tensor, name)
        for index, tensor in enumerate(each for group in self.groups() for each in group["params"]):
            names.setdefault(tensor, f"parameter {index} of the optimizer")
        weights: dict[str, torch.Tensor] = {}
        for tensor, name in names.items():
            while name in weights:
                name += "'"
            weights[name] = tensor
        return weights

    @staticmethod
    def optimizer_state(
        optimizers: list[torch.optim.Optimizer], weights: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return the optimizers' state tensors for `weights`, by names like "exp_avg of bias"."""
        names = {tensor: name for name, tensor in weights.items()}
        return {
            f"{key} of {names[weight]}": value
            for optimizer in optimizers
            for weight, state in vars(optimizer).get("state", {}).items()
            if weight in names and isinstance(state, dict)
            for key, value in state.items()
            if isinstance(value, torch.Tensor)
        }

    def hyperparameters(self) -> dict[str, Any]:
        """Return the groups' plain settings, under names such as "lr" and "lr of group 1"."""
        return {
            f"{key} of group {index}" if index else key: plain
            for index, group in enumerate(self.groups())
            for key, value in group.items()
            if key != "params" and (plain := plain_setting(value)) is not None
        }


def plain_setting(value: object) -> Any:
    """Return a parameter group's setting as a float or a list of floats.

    Return None if the setting is not numeric, or if reading it would take a sync.
    """
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, tuple | list) and value and isinstance(value[0], int | float):
        return [plain_setting(each) for each in value]
    is_at_hand = isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
    return float(value) if is_at_hand else None  # type: ignore[arg-type]
