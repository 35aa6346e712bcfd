"""Tells which suspects a replay must not provoke, because that could end the process.

Replays clamp the indices of torch's operators. They cannot clamp those of compiled and custom
kernels or of a CUDA graph, and one bad index there costs the process its GPU. Delaying any
stream can provoke a race, since both of its sides may be waiting for that stream.
"""

from __future__ import annotations

import re

from syncguard.base import torch_private
from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_names import Maker, maker_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings.touches import Suspect

_INTEGERS = re.compile(r"\blong\b|<int[,>]|lambda\(int\b")


def may_feed_a_bad_index(suspect: Suspect, recording: Recording) -> bool:
    """Return whether provoking a suspect could give a bad index to a kernel that has no clamp.

    That needs the suspect's late launch to handle indices, and such a kernel to use them.
    """
    if suspect.kind != "stream-race" or not _may_handle_indices(suspect, recording):
        return False
    if not suspect.is_proven:  # correct jobs have such pairs too, and should keep their delays
        return _is_unclamped(recording.entries[suspect.early], recording)
    for entry in recording.entries[suspect.late :]:
        if entry.kind == Kind.STEP_END:
            break
        if _is_unclamped(entry, recording):
            return True
    return False


def _may_handle_indices(suspect: Suspect, recording: Recording) -> bool:
    """Return whether a suspect's late launch may read or write indices.

    A custom kernel's race that is not proven is provoked anyway, since nothing else finds it.
    """
    late = recording.entries[suspect.late]
    if late.kind != Kind.KERNEL:
        return True
    name = recording.kernels[late.a].name
    if maker_of(name) is Maker.TORCH:
        return bool(_INTEGERS.search(torch_private.demangled(name).partition(">(")[0] + ">"))
    return suspect.is_proven and _is_unclamped(late, recording)


def _is_unclamped(entry: Entry, recording: Recording) -> bool:
    """Return whether replays cannot clamp a launch's indices."""
    if entry.kind != Kind.KERNEL:
        return bool(entry.flags & Flag.GRAPH)
    return maker_of(recording.kernels[entry.a].name) in (Maker.INDUCTOR, Maker.CUSTOM)
