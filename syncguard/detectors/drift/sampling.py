"""Takes digests and norms of one rank's replicated weights, with no sync."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial

import torch

from syncguard.base import torch_private
from syncguard.cuda import kernel_overrides
from syncguard.cuda.readings import Readings
from syncguard.detectors.drift import samples
from syncguard.detectors.drift.replicas import ReplicaFinder, Replicas
from syncguard.detectors.drift.samples import Brief, Details, Moment, Weight
from syncguard.runtime import digests
from syncguard.runtime.model import Model, plain_setting
from syncguard.state import memory
from syncguard.state.digest import readable

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Sample:
    """A `Sample` holds the digests of one rank's replicas, once `readings` has delivered them."""

    def __init__(
        self,
        replicas: Replicas,
        model: Model,
        finder: ReplicaFinder,
        first_versions: dict[int, int],
        readings: Readings,
        is_last: bool,
    ) -> None:
        """Start computing the digests and norms of the weights, which `readings` delivers later.

        A weight that is sampled for the first time has its version added to `first_versions`.
        """
        weights, shared = replicas.weights, set(replicas.weights.values())
        self.size, self._collectives = (
            replicas.group.size(),
            torch_private.issued_in(replicas.group),
        )
        groups = (each for each in model.groups() if not shared.isdisjoint(each["params"]))
        rates = (plain_setting(each.get("lr")) for each in groups)
        self._rates = [each for each in rates if isinstance(each, float) and math.isfinite(each)]
        self._digests = digests.of_weights(weights, readings)
        self._norms: dict[str, float] = {}
        self._request_norms(weights, readings)
        self._state: digests.Digests = {}
        if is_last or not first_versions:  # otherwise a difference here shows in the weights
            own = [each for each in model.optimizers() if _keeps_whole_state(each)]
            self._state = digests.of_weights(model.optimizer_state(own, weights), readings)
        self._facts: dict[str, tuple[int, str]] = {}
        for name, weight in weights.items():
            version = torch_private.version(weight) or 0
            writes = (
                version - first_versions.setdefault(id(weight), version) + finder.optimizer_steps
            )
            self._facts[name] = writes, _reduction(name, replicas, finder)

    def _request_norms(self, weights: dict[str, torch.Tensor], readings: Readings) -> None:
        norms: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
        with memory.plain_torch(), kernel_overrides.bypassed():
            for name, weight in weights.items():
                values = readable(weight)
                if values is not None and values.dtype in _FLOATS:
                    dtype = torch.promote_types(values.dtype, torch.float32)
                    norms[values.device][name] = torch.linalg.vector_norm(values, dtype=dtype)
            for each in norms.values():
                readings.request(
                    torch.stack([*each.values()]), partial(self._set_norms, list(each))
                )

    def _set_norms(self, names: list[str], values: list[float]) -> None:
        self._norms.update(
            pair for pair in zip(names, values, strict=True) if math.isfinite(pair[1])
        )

    def posted(self, moment: Moment, batch: int | None) -> tuple[Brief, Details]:
        known = {name: each for name, each in self._digests.items() if each is not None}
        weights = {
            n: Weight(each, self._norms.get(n), *self._facts[n]) for n, each in known.items()
        }
        whole = digests.of_plain([*sorted(known.items()), *sorted(self._state.items())])
        brief = Brief(moment, self._collectives, whole, self._rates, batch)
        return brief, Details(moment.count, weights, self._state)


def _keeps_whole_state(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer is torch's own.

    Others, such as ZeRO, may keep only their rank's part.
    """
    return type(optimizer).__module__.startswith("torch.optim.")


def _reduction(name: str, replicas: Replicas, finder: ReplicaFinder) -> str:
    if (ddp := replicas.wrappers.get(name)) is None:
        return str(finder.turns[id(replicas.weights[name])])
    if not torch_private.has_run_forward(ddp):
        return samples.NEVER_CALLED
    return samples.REDUCED if torch_private.buckets_are_final(ddp) else samples.NEVER_REDUCED
