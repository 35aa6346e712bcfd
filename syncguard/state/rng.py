"""Saves random number generators, both the global ones and those that the step owns."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from syncguard.state.containers import Opaque, StateHolder

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)


class SavedGenerator(Opaque):
    """A `SavedGenerator` holds a generator's state, and its `contents` change with every draw."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        super().__init__(get, set)
        self._get = get

    def contents(self) -> dict[Any, Any]:
        return {as_bytes(self._get()): None}


def as_bytes(state: Any) -> bytes:
    """Return a generator's state in a form that can be compared."""
    return pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state)


def is_on_the_host(generator: Any) -> bool:
    return not isinstance(generator, torch.Generator) or generator.device.type != "cuda"


def state_of(generator: Any) -> Any:
    """Return the state of a host generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Give a host generator a state that `state_of` has returned."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def holder_of(generator: Any) -> StateHolder:
    if is_on_the_host(generator):
        return SavedGenerator(partial(state_of, generator), partial(set_state, generator))

    # Setting a generator's offset makes cuDNN's RNNs draw a new dropout state. Setting it
    # through another generator that shares its state does not.
    twin = generator.graphsafe_get_state()

    def restore(state: tuple[int, int]) -> None:
        generator.graphsafe_set_state(twin)
        twin.manual_seed(state[0]).set_offset(state[1])

    return SavedGenerator(lambda: (twin.initial_seed(), twin.get_offset()), restore)


def global_holders() -> list[StateHolder]:
    """Return a `StateHolder` for each global random generator of torch, Python and NumPy."""
    holders = [holder_of(each) for each in (torch.default_generator, random, np.random)]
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
