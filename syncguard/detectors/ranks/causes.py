"""The likely cause of a parting, which side is the odd one, and the fix in a framework's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from syncguard.base import stacks, torch_private
from syncguard.detectors.ranks.comparison import Parting, Place, Proof

_SAME_ORDER = "Every rank must issue the same collectives in the same order."
_LIGHTNING_LOGS = ("log", "_get_cache")
_FIXES = {
    "keys": {
        "lightning": "Log the same keys in the same order on every rank, say from a sorted list.",
        "": "Attach the same metrics in the same order on every rank.",
    },
    "lines": {
        "": f"{_SAME_ORDER}\nMove these reductions out of any branch on the rank or the data."
    },
    "metric": {
        "lightning": "Call self.log(..., sync_dist=True) on every rank. To log on one, pass\n"
        "rank_zero_only=True without sync_dist.",
        "": "Compute the metric on every rank, and only log it on one.",
    },
    "checkpoint": {
        "lightning": "Call trainer.save_checkpoint on every rank: only rank 0 writes the file.",
        "ignite": "Attach Checkpoint on every rank: only rank 0 writes the file.",
        "": "Gather the state on every rank, and only write the file on one.",
    },
    "evaluation": {
        "lightning": "Run trainer.validate or trainer.test on every rank, or on a Trainer with "
        "devices=1.",
        "ignite": "Run the evaluator on every rank, not under idist.one_rank_only or a test of the "
        "rank.",
        "": "Evaluate on every rank, or on one with model.module and no reduced metrics.",
    },
    "uneven": {
        "lightning": "Give every rank as many batches: use a DistributedSampler, or set\n"
        "Trainer(limit_train_batches=...) to the smallest count.",
        "ignite": "Give every rank as many batches: use idist.auto_dataloader, or pass the\n"
        "smallest count to engine.run(epoch_length=...).",
        "": "Give every rank as many batches with a DistributedSampler, or use DDP's join().",
    },
    "skipped": {
        "": "On a batch with nothing to learn from, return the model's own loss times zero.\n"
        "A new tensor, None or an early return leaves the other ranks waiting for gradients.",
    },
    "groups": {"": "Issue the collectives of different groups in the same order on every rank."},
    "other": {
        "": f"{_SAME_ORDER}\nLook for a branch on the rank or on the data above these lines."
    },
}


class Cause(NamedTuple):
    odd: int
    """The index of the side."""
    text: str
    """What that side does."""
    fix: str
    is_uneven: bool = False
    """Some ranks have more batches than the others."""


def _in(place: Place, *functions: str) -> bool:
    return any(frame.function in functions for frame in place.stack)


def is_reducing_gradients(place: Place) -> bool:
    """On a GPU, that is done by autograd's thread, which has no frames."""
    is_reduction = place.call is not None and "reduce" in place.call.operator
    return is_reduction and (not place.stack or _in(place, *torch_private.BACKWARD_CALLS))


def _saves(place: Place) -> bool:
    files = (frame.file.replace("\\", "/") for frame in place.stack)
    return _in(place, "save_checkpoint", "state_dict") or any(
        file.endswith("ignite/handlers/checkpoint.py") for file in files
    )


def is_past_its_batches(place: Place) -> bool:
    return place.call is None or place.progress.batch_index < 0


def cause_of(parting: Parting) -> Cause:
    firsts = [side[0] for side in parting.sides]
    smallest = len(parting.sides[-1])
    candidates = [i for i, side in enumerate(parting.sides) if len(side) == smallest]

    def only(test: Callable[[Place], bool]) -> int | None:
        """A side of the fewest ranks that passes, where some other side does not."""
        passing = [index for index in candidates if test(firsts[index])]
        return passing[0] if passing and not all(map(test, firsts)) else None

    def cause(odd: int | None, text: str, topic: str) -> Cause:
        packages = {stacks.library_of(f.file) for place in firsts for f in place.stack}
        framework = "lightning" if packages & {"lightning", "pytorch_lightning"} else ""
        framework = framework or "ignite" * ("ignite" in packages)
        fixes = _FIXES[topic]
        side, fix = candidates[-1] if odd is None else odd, fixes.get(framework, fixes[""])
        return Cause(side, text, fix, topic == "uneven")

    if parting.proof is Proof.KEYS:
        return cause(None, "reduces other keys, or the same ones in another order", "keys")
    if parting.proof is Proof.LINES:
        return cause(None, "issues its reductions in another order", "lines")
    if parting.proof is Proof.CROSSED:
        return cause(None, "takes two process groups in another order", "groups")
    if len({each.progress.loop for each in firsts}) == 1:
        most = max(each.progress.batches for each in firsts)
        goes_on = [each for each in firsts if not is_past_its_batches(each)]
        has_more = [each for each in goes_on if each.progress.batches == most]
        is_one_epoch = parting.proof is Proof.ENDED or not _has_run_on(firsts)
        if has_more and len(goes_on) < len(firsts) and is_one_epoch:
            odd = only(lambda each: not is_past_its_batches(each))
            return cause(odd, f"has {'fewer' if odd is None else 'more'} batches", "uneven")
    if (
        odd := only(lambda each: each.progress.kind != "train" and each.progress.is_in_step)
    ) is not None:
        return cause(odd, "evaluates alone", "evaluation")
    if (odd := only(_saves)) is not None:
        return cause(odd, "saves a checkpoint alone", "checkpoint")
    if (odd := only(lambda each: bool(each.call and each.call.label))) is not None:
        is_evaluator = any(e.progress.loop != firsts[odd].progress.loop for e in firsts)
        if is_evaluator and not _in(firsts[odd], *_LIGHTNING_LOGS):
            return cause(odd, "evaluates alone", "evaluation")
        return cause(odd, "reduces a metric that the others do not", "metric")
    reducing = [each.progress for each in firsts if is_reducing_gradients(each)]
    odd = only(lambda each: not is_reducing_gradients(each))
    if reducing and odd is not None and firsts[odd].progress[:3] >= reducing[0][:3]:
        return cause(odd, "has skipped the reduction of its gradients", "skipped")
    return cause(only(_is_unusual), "has taken another path", "other")


def _has_run_on(firsts: list[Place]) -> bool:
    """A side that is in a batch has already begun the next epoch."""
    return any(each.progress.batch_index == 0 for each in firsts)


def _is_unusual(place: Place) -> bool:
    """It is in a collective that it has not issued before."""
    if place.call is None:
        return False
    position = place.position
    index = position.calls.index(place.call)
    return sum(group.calls.count(index) for group in position.groups.values()) <= 1
