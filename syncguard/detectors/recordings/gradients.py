"""Finds a gradient that shares its memory with a CUDA graph's output, and so is not accumulated.

Autograd keeps the first gradient that it gets for a parameter as `.grad`, without a copy. If that
is a graph's static buffer, the graph's next launch overwrites it, and autograd then adds the buffer
to itself. No delay shows that, but a recording has the addition with one address for all operands.
"""

from __future__ import annotations

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import accesses_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings.touches import Suspect

KIND = "gradient-overwritten"


def overwritten_gradients(recording: Recording) -> list[Suspect]:
    """Return each graph launch in a backward pass after which a tensor is added to itself."""
    found, graph = [], None
    for index, entry in enumerate(recording.entries):
        if entry.kind == Kind.STEP_END:
            graph = None
        elif entry.flags & Flag.AUTOGRAD and entry.flags & Flag.GRAPH:
            graph = index
        elif graph is not None and (address := _added_to_itself(entry, recording)):
            found.append(Suspect(KIND, graph, index, address, is_proven=True))
            graph = None
    return found


def _added_to_itself(entry: Entry, recording: Recording) -> int:
    """Return the address of a tensor that a launch adds to itself, or 0.

    Only autograd's own launches count, which have no Python stack.
    """
    is_autograds = entry.kind == Kind.KERNEL and entry.flags & Flag.AUTOGRAD and not entry.stack
    if not (is_autograds and "CUDAFunctor_add" in recording.kernels[entry.a].name):
        return 0
    operands = [access.start for access in accesses_of(entry, recording) if access.is_exact]
    return operands[0] if len(operands) == 3 and len(set(operands)) == 1 else 0
