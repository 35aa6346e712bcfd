"""Runs trial kernels to confirm that `kernel_arguments` decodes this torch build's launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from syncguard.base import torch_private
from syncguard.cuda import health
from syncguard.cuda.kernel_arguments import family_of
from syncguard.cuda.recorder import recorder

_SIDE = 32


class _Trial(NamedTuple):
    """A `_Trial` is one launch, with the tensors that it must be seen to write and to read."""

    family: str
    launch: Callable[[], object]
    written: Sequence[torch.Tensor]
    read: Sequence[torch.Tensor]


def _trials() -> Iterator[_Trial]:
    a, b, c, d, wide = torch.ones(5, 2, _SIDE, _SIDE, dtype=torch.float32, device="cuda")
    x, y, z, w, step = a[0], b[0], c[0], d[0], a[1, 0, 0]
    yield _Trial("elementwise", lambda: torch.add(x, y, out=z), [z], [x, y])
    yield _Trial("strided elementwise", lambda: torch.add(x, y.T, out=z), [z], [x, y])
    yield _Trial("strided elementwise", lambda: torch.neg(y.T, out=z), [z], [y])
    yield _Trial("reduction", lambda: torch.sum(x, 0, out=z[0]), [z], [x])
    yield _Trial("cat", lambda: torch.cat([x, y], out=wide.view(-1, _SIDE)), [wide], [x, y])
    yield _Trial("foreach", lambda: torch_private.add_all([x, y], [z, w]), [x, y], [z, w])
    yield _Trial("foreach", lambda: torch_private.add_all([x, y], [1.0, 2.0]), [x, y], [])
    fused = torch_private.fused_adam
    yield _Trial("fused optimizer", lambda: fused(x, y, z, w, step), [x], [y, z, w])


@functools.cache
def misread_families() -> frozenset[str]:
    """Return the families of torch's kernels whose arguments `kernel_arguments` decodes wrongly.

    This launches a kernel of each family on the current stream. The recorder must be on.
    """
    health.becomes_idle()  # or these tensors could get memory that a racing stream still uses
    with torch_private.no_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False):
        return frozenset(trial.family for trial in _trials() if not _is_read_right(trial))


def _is_read_right(trial: _Trial) -> bool:
    try:
        recording = recorder.probe(trial.launch)
        (entry,) = recording.entries
        family, reader = family_of(recording.kernels[entry.a])
        accesses = reader(entry) if reader else []
    except Exception:  # whatever went wrong, the layout has not been confirmed
        return False
    expected = {tensor.data_ptr(): True for tensor in trial.written}
    expected |= {tensor.data_ptr(): False for tensor in trial.read}
    fits = all(access.stop - access.start <= _SIDE * _SIDE for access in accesses)
    return (
        family == trial.family
        and fits
        and {access.start: bool(access.writes) for access in accesses} == expected
    )
