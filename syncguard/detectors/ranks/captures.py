"""This module keeps reads of NCCL's Flight Recorder apart from captures of CUDA graphs.

A read queries the events of unfinished collectives. That would end a capture in CUDA's default
mode, and a capture in any mode that has recorded one of those events.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from syncguard.base.patching import patched


class GraphCaptures:
    """A `GraphCaptures` knows which of torch's CUDA graphs are being captured."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Patch `CUDAGraph` inside the block, to track which graphs are being captured."""
        kind = torch.cuda.CUDAGraph
        begin, end = kind.capture_begin, kind.capture_end

        @functools.wraps(begin)
        def capture_begin(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
            with self._lock:
                begin(graph, *args, **kwargs)
                self._graphs.add(graph)

        @functools.wraps(end)
        def capture_end(graph: torch.cuda.CUDAGraph) -> None:
            try:
                end(graph)
            finally:
                self._graphs.discard(graph)

        with (
            patched(kind, "capture_begin", capture_begin),
            patched(kind, "capture_end", capture_end),
        ):
            yield

    @contextmanager
    def held_back(self) -> Iterator[bool]:
        """Block other threads from starting a graph capture, and yield whether one is running."""
        with self._lock:
            yield bool(self._graphs)
