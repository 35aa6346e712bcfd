"""Saves random number generators, both the global ones and those that the step owns."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from syncguard.state.containers import Opaque, StateHolder

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)


class _State(Opaque):
    """A `_State` holds a generator's state, and its `contents` change with every draw."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        super().__init__(get, set)
        self._get = get

    def contents(self) -> dict[Any, Any]:
        state = self._get()
        return {pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state): None}


def holder_of(generator: Any) -> StateHolder:
    if isinstance(generator, torch.Generator):
        return _torch_holder(generator)
    if isinstance(generator, random.Random):
        return _State(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _State(lambda: generator.get_state(legacy=False), generator.set_state)
    return _State(lambda: generator.state, lambda state: setattr(generator, "state", state))


def _torch_holder(generator: torch.Generator) -> StateHolder:
    if generator.device.type != "cuda":
        return _State(generator.get_state, generator.set_state)

    # Setting a generator's offset makes cuDNN's RNNs draw a new dropout state. Setting it
    # through another generator that shares its state does not.
    twin = generator.graphsafe_get_state()

    def restore(state: tuple[int, int]) -> None:
        generator.graphsafe_set_state(twin)
        twin.manual_seed(state[0]).set_offset(state[1])

    return _State(lambda: (twin.initial_seed(), twin.get_offset()), restore)


def global_holders() -> list[StateHolder]:
    """Return holders for the global generators of torch, Python and NumPy."""
    holders = [
        holder_of(torch.default_generator),
        _State(random.getstate, random.setstate),
        _State(lambda: np.random.get_state(legacy=False), np.random.set_state),
    ]
    if torch.cuda.is_initialized():
        holders += map(holder_of, torch.cuda.default_generators)
    elif torch.cuda.is_available():
        holders.append(Opaque(lambda: None, _rewind_if_started))
    return holders


def _rewind_if_started(_: None) -> None:
    """Rewind CUDA's generators if the replay was the first to use CUDA."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.set_offset(0)
