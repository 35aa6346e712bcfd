"""Provides settings, such as fixed seeds, that may make a step deterministic.

Each is tried in replays before a finding recommends it.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from syncguard.base import python_private, stacks, torch_private
from syncguard.base.patching import patched, warnings_ignored
from syncguard.base.process import is_replaying
from syncguard.base.stacks import Stack


@contextmanager
def deterministic_algorithms(_: object) -> Iterator[None]:
    """Turn on torch's deterministic algorithms for one replay.

    Torch's fill of new memory stays off, since it writes integers that are bad indices.
    """
    with ExitStack() as stack:
        if torch_private.has_loaded_compiler():  # compiled code is specialized on this setting
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        stack.enter_context(warnings_ignored())
        stack.enter_context(torch_private.deterministic_without_fill())
        yield


class Seeding:
    """`Seeding` fixes the seed of each NumPy or Python generator that a replay makes with none."""

    def __init__(self) -> None:
        self.stacks: dict[Stack, None] = {}
        """These are the stacks of the calls that asked the operating system for a random seed."""

    @contextmanager
    def applied(self, _: object) -> Iterator[None]:
        """Fix the seeds during one replay. This method is that replay's observer."""
        source, seed = random.Random(0), random.Random.seed
        entropy = getattr(*python_private.ENTROPY)

        @torch_private.never_compiled
        def fixed_entropy(count: int) -> bytes:
            return source.randbytes(count) if self._note() else bytes(entropy(count))

        @torch_private.never_compiled
        def fixed_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, source.random() if a is None and self._note() else a, version)

        with (
            patched(*python_private.ENTROPY, fixed_entropy),
            patched(random.Random, "seed", fixed_seed),
        ):
            yield

    def _note(self) -> bool:
        """Return whether this thread is in a replay, and if so add its stack to `stacks`."""
        if is_replaying():
            stack = stacks.capture()
            self.stacks[tuple(f for f in stack if stacks.library_of(f.file) != "python")] = None
        return is_replaying()
