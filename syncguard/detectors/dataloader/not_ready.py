"""Is a batch handed over before the loader's stream has finished it?

The loader's streams are delayed. A shadow copy is taken as the batch arrives, and the real step
runs only after a sync. A loader that works `depth` batches ahead hands over that many finished
batches first. Their steps run with no sync, so a depth is tried only after all smaller ones proved
that the batch arriving then does not depend on the delayed work.
"""

from __future__ import annotations

import torch

from syncguard.base import torch_private
from syncguard.detectors.dataloader.probe import Fields, Hit, Probe, delay_for
from syncguard.state.batch import same_bits

_MAX_IDLE_STEPS = 2
_SHORTEST_S = 0.15  # a delay that runs out on a busy GPU looks like a loader that waited


class NotReady(Probe):
    def __init__(
        self, paths: frozenset[str], depth: int, step_seconds: float, fields: Fields
    ) -> None:
        super().__init__()
        self._paths, self.depth = paths, depth
        self.runs_further_ahead = False
        self._seconds = max(delay_for(depth + 1, step_seconds), _SHORTEST_S)
        self._delayed: set[torch.cuda.Stream] = set()
        self._passed = self._idle = 0
        self._in_use = {_address(tensor): _identity(tensor) for tensor in fields.values()}
        self._allocated = _allocated_blocks() if depth else set()

    def on_loader_stream(self, stream: torch.cuda.Stream) -> None:
        if stream.query() or stream not in self._delayed:
            self._delayed.add(stream)
            self.delay(stream, self._seconds)

    def arrive(self, fields: Fields) -> None:
        fields = {path: tensor for path, tensor in fields.items() if path in self._paths}
        if not self._delayed:
            self._idle += 1
            self.done = self._idle >= _MAX_IDLE_STEPS
        elif self._passed < self.depth and all(map(self._was_there, fields.values())):
            self._passed += 1
        else:
            self.done = True
            self._compare(fields)

    def _was_there(self, tensor: torch.Tensor) -> bool:
        """A loader thread's lead can shrink. New memory gives that away."""
        address = _address(tensor)
        same = self._in_use.get(address, _identity(tensor)) == _identity(tensor)
        return same and address in self._allocated

    def _compare(self, fields: Fields) -> None:
        early = {path: tensor.clone() for path, tensor in fields.items()}
        self.main.synchronize()
        independent = self.is_delaying
        for stream in self._delayed:
            self.main.wait_stream(stream)
        control = {path: tensor.clone() for path, tensor in fields.items()}
        torch.cuda.synchronize()
        for path, tensor in fields.items():
            if not same_bits(early[path], control[path]) and same_bits(control[path], tensor):
                sites = tuple(self.loader_streams.values())[:1]
                self.hit = Hit("batch-not-ready", path, sites, self._seconds, self.depth)
                return
        self.runs_further_ahead = independent and self._passed == self.depth


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: torch.Tensor) -> int:
    return torch_private.storage_id(tensor.untyped_storage())


def _allocated_blocks() -> set[int]:
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    return {block["address"] for block in blocks if block["state"] == "active_allocated"}
