"""This module guesses why ranks are out of step, which side is at fault, and how to fix it.

The guess only words the finding. Whether there is a finding is decided in `comparison`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from syncguard.base import stacks, torch_private
from syncguard.detectors.ranks.comparison import Mismatch, Proof, RankView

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
"""These are the fixes by topic and then by framework. The key "" stands for any other framework."""


class MismatchCause(NamedTuple):
    """A `MismatchCause` is the most likely explanation of a mismatch."""

    odd: int
    """This is the index in `Mismatch.sides` of the ranks that are most likely at fault."""
    text: str
    """This phrase says what the ranks at fault do, as in "saves a checkpoint alone"."""
    fix: str
    is_uneven: bool = False
    """Some ranks have more batches than the others."""


def cause_of(mismatch: Mismatch) -> MismatchCause:
    """Return a mismatch's likeliest cause, trying specific explanations before general ones."""
    views = [side[0] for side in mismatch.sides]
    smallest = len(mismatch.sides[-1])
    minorities = [index for index, side in enumerate(mismatch.sides) if len(side) == smallest]

    def only(test: Callable[[RankView], bool]) -> int | None:
        """Return the index of a smallest side that passes the test, unless all sides pass it."""
        passing = [index for index in minorities if test(views[index])]
        return passing[0] if passing and not all(map(test, views)) else None

    def cause(odd: int | None, text: str, topic: str) -> MismatchCause:
        fix = _FIXES[topic].get(_framework_of(views), _FIXES[topic][""])
        return MismatchCause(minorities[-1] if odd is None else odd, text, fix, topic == "uneven")

    if mismatch.proof is Proof.KEYS:
        return cause(None, "reduces other keys, or the same ones in another order", "keys")
    if mismatch.proof is Proof.LINES:
        return cause(None, "issues its reductions in another order", "lines")
    if mismatch.proof is Proof.CROSSED:
        return cause(None, "takes two process groups in another order", "groups")
    if _has_uneven_batches(views, mismatch.proof):
        odd = only(lambda view: not is_past_its_batches(view))
        return cause(odd, f"has {'fewer' if odd is None else 'more'} batches", "uneven")
    if (odd := only(_evaluates)) is not None:
        return cause(odd, "evaluates alone", "evaluation")
    if (odd := only(_saves)) is not None:
        return cause(odd, "saves a checkpoint alone", "checkpoint")
    if (odd := only(_reduces_a_metric)) is not None:
        is_evaluator = any(view.progress.loop != views[odd].progress.loop for view in views)
        if is_evaluator and not _is_inside(views[odd], *_LIGHTNING_LOGS):
            return cause(odd, "evaluates alone", "evaluation")
        return cause(odd, "reduces a metric that the others do not", "metric")
    reducing = [view.progress for view in views if is_reducing_gradients(view)]
    odd = only(lambda view: not is_reducing_gradients(view))
    if reducing and odd is not None and views[odd].progress.batch >= reducing[0].batch:
        return cause(odd, "has skipped the reduction of its gradients", "skipped")
    return cause(only(_is_in_a_new_collective), "has taken another path", "other")


def is_reducing_gradients(view: RankView) -> bool:
    """Return whether a rank is in a reduction that the backward pass issued.

    On a GPU that is done by autograd's thread, which has no Python frames.
    """
    is_reduction = view.call is not None and "reduce" in view.call.operator
    return is_reduction and (not view.stack or _is_inside(view, *torch_private.BACKWARD_CALLS))


def is_past_its_batches(view: RankView) -> bool:
    """Return whether a rank is outside its epoch's batches, or is in no collective."""
    return view.call is None or view.progress.batch_index < 0


def _framework_of(views: list[RankView]) -> str:
    packages = {stacks.library_of(frame.file) for view in views for frame in view.stack}
    if packages & {"lightning", "pytorch_lightning"}:
        return "lightning"
    return "ignite" if "ignite" in packages else ""


def _has_uneven_batches(views: list[RankView], proof: Proof) -> bool:
    """Return whether a mismatch looks as if the ranks have different numbers of batches.

    That is so if the ranks with the most batches go on in an epoch that others have ended.
    """
    if len({view.progress.loop for view in views}) > 1:
        return False
    most = max(view.progress.batches for view in views)
    going_on = [view for view in views if not is_past_its_batches(view)]
    has_more = any(view.progress.batches == most for view in going_on)
    has_begun_next_epoch = any(view.progress.batch_index == 0 for view in views)
    is_one_epoch = proof is Proof.ENDED or not has_begun_next_epoch
    return has_more and len(going_on) < len(views) and is_one_epoch


def _is_inside(view: RankView, *functions: str) -> bool:
    return any(frame.function in functions for frame in view.stack)


def _evaluates(view: RankView) -> bool:
    return view.progress.kind != "train" and view.progress.is_in_step


def _saves(view: RankView) -> bool:
    files = (frame.file.replace("\\", "/") for frame in view.stack)
    return _is_inside(view, "save_checkpoint", "state_dict") or any(
        file.endswith("ignite/handlers/checkpoint.py") for file in files
    )


def _reduces_a_metric(view: RankView) -> bool:
    return bool(view.call and view.call.label)


def _is_in_a_new_collective(view: RankView) -> bool:
    """Return whether a rank is in a collective that it has not issued before."""
    if view.call is None:
        return False
    position = view.position
    index = position.calls.index(view.call)
    return sum(group.calls.count(index) for group in position.groups.values()) <= 1
