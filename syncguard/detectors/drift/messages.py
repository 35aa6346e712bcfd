"""This module words a drift as a finding, with its cause if the evidence rules out the others."""

from __future__ import annotations

from typing import Any, NamedTuple

from syncguard.base import stacks
from syncguard.base.stacks import Stack
from syncguard.detectors.drift import samples
from syncguard.detectors.drift.samples import Drift
from syncguard.findings import Finding
from syncguard.reporting.text import listed, number, ranks_named

_MOST_SIDES, _MOST_NAMES = 4, 50
AFTER_TRAINING = (
    "The ranks' weights differ at the loop's end, and did not at the comparison before. That is "
    "expected if some ranks load other weights after training."
)


class DriftCause(NamedTuple):
    """A `DriftCause` holds the name of a reason for drift, a sentence on it, and its fix."""

    name: str
    text: str
    fix: str


AT_THE_START = DriftCause(
    "initial state",
    "They differed before the first step.",
    "Load or initialize the model and the optimizer alike on every rank, or broadcast them.",
)
BYPASS = DriftCause(
    "bypassed DDP",
    "The forward pass never goes through their DistributedDataParallel wrapper, so it does not "
    "average their gradients.",
    "Call the wrapper itself, not its .module or a method of that.",
)
UNREDUCED = DriftCause(
    "unreduced gradients",
    "The forward pass goes through DDP, but no backward pass has averaged their gradients.",
    "Under Lightning's manual optimization, call self.manual_backward(loss), not loss.backward().\n"
    "Elsewhere, call backward(), since DDP does not see torch.autograd.grad.",
)
ORDER = DriftCause(
    "order of reductions",
    "The ranks all-reduce their gradients in different orders, so different weights' are mixed.",
    "Reduce them in a fixed order, such as sorted(names). The order of a set differs by process.",
)
RATES = DriftCause(
    "learning rates",
    "Their learning rates differ.",
    "Step the scheduler alike on every rank.\nIf it follows a metric, as ReduceLROnPlateau does, "
    "reduce that across ranks first: in Lightning, with self.log(..., sync_dist=True).",
)
UPDATES = DriftCause(
    "update on some ranks",
    "Some ranks have written to them more often than others, which is the likely cause.",
    "Run optimizer.step() and any other write to these weights on every rank, or on none. To skip "
    "a step, all-reduce the decision first.",
)
UNKNOWN = DriftCause(
    "",
    "",
    "Look for a write to these weights or to their gradients on some ranks only, for a forward "
    "pass through .module, and for a last backward pass under no_sync().",
)


def cause_of(drift: Drift, first: Drift) -> DriftCause:
    """Return the cause of a drift. `first` is the earliest sample at which the ranks differed."""
    ours, theirs = (details.weights for details in drift.details)
    pairs = [(ours[name], theirs[name]) for name in drift.gaps]
    reductions = {weight.reduction for pair in pairs for weight in pair}
    if not first.moment.count and not first.learning_rates:
        return AT_THE_START
    if reductions == {samples.NEVER_CALLED}:
        return BYPASS
    if reductions == {samples.NEVER_REDUCED}:
        return UNREDUCED
    if any(one.reduction.isdecimal() and one.reduction != other.reduction for one, other in pairs):
        return ORDER
    if drift.learning_rates:
        return RATES
    return UPDATES if any(one.writes != other.writes for one, other in pairs) else UNKNOWN


def may_follow_training(drift: Drift) -> bool:
    """Return whether a drift that only the last sample shows may have begun after the last step.

    Programs load their best checkpoint or averaged weights on one rank then. That shows as more
    writes, or if it goes through `.data`, leaves the optimizer's state equal.
    """
    if (cause := cause_of(drift, drift)) not in (RATES, UPDATES, UNKNOWN):
        return False
    ours, theirs = (details.weights for details in drift.details)
    has_more_writes = any(ours[name].writes != theirs[name].writes for name in drift.gaps)
    return has_more_writes or (cause is UNKNOWN and not drift.optimizer_state)


def finding(drift: Drift, first: Drift, agreed_at: int | None, stack: Stack) -> Finding:
    """Return the finding for a drift. The ranks last agreed before the step `agreed_at`."""
    cause, step = cause_of(drift, first), first.moment.step
    names = sorted(drift.gaps, key=drift.gaps.__getitem__, reverse=True)
    sides = " against ".join(map(ranks_named, drift.sides[:_MOST_SIDES]))
    more = len(drift.sides) - _MOST_SIDES
    evidence: dict[str, Any] = {
        "apart": sides + (f", and {more} more sets" if more > 0 else ""),
        "tensors": names[:_MOST_NAMES],
        "tensor_count": len(names),
        "began": f"before step {step}" if agreed_at is None else _between(agreed_at, step - 1),
        "steps": [agreed_at, step],
        "odd_ranks": sorted(rank for side in drift.sides[1:] for rank in side),
        "cause": cause.name,
    }
    if names:
        evidence["largest_gap"] = f"{drift.gaps[names[0]]:.2g} of the norm of {names[0]}"
    if drift.learning_rates:
        rates = (listed([*map(number, of_rank)], 4) for of_rank in drift.learning_rates)
        evidence["learning_rates"] = " against ".join(rates)
    if first.optimizer_state:
        evidence["optimizer_state"] = listed(first.optimizer_state, 4)
    what = "weights" if names else "learning rates"
    role = "bypasses DDP" if cause is BYPASS else "reduces"
    return Finding(
        kind="rank-drift",
        step=drift.moment.step,
        batch_index=drift.moment.batch_index,
        message=f"Ranks that should hold the same {what} do not.\n{cause.text}".strip(),
        fix=cause.fix,
        sites=(stacks.site_of(role, stack),) if stack and cause in (BYPASS, ORDER) else (),
        evidence=evidence,
    )


def _between(first: int, last: int) -> str:
    return f"in step {first}" if first >= last else f"between steps {first} and {last}"


def same_batches(ranks: list[int]) -> str:
    """Return the sentences for the run's summary that say these ranks train on equal batches."""
    return (
        f"{ranks_named(ranks).capitalize()} average their gradients, and train on the same "
        "batches. Unless that is meant, give the DataLoader a DistributedSampler."
    )
