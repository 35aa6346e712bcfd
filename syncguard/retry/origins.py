"""Puts into words where a retry saw a NaN or an infinity begin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from syncguard.base import stacks
from syncguard.findings import RACE_KINDS, Finding, Site
from syncguard.retry.subject import Subject
from syncguard.retry.tracer import BACKWARD, CUSTOM_KERNEL, FORWARD, PYTHON_NUMBER, UPDATE

NOT_TRACED = "Where it began is not known."
_IN_PLACE = "Look at that sample, and at the lines that write to the batch in place."
_HALF_WEIGHTS = (
    "An eps such as 1e-8 is zero in float16, and so is the square of a small gradient.\n"
    "Keep the weights in float32 and use autocast, or use bfloat16."
)
_PHASES = {
    FORWARD: "the forward pass",
    BACKWARD: "the backward pass",
    UPDATE: "the weights' update",
}
_ADVICE = {
    ("div", "reciprocal", "rsqrt"): "The divisor can be zero: add an epsilon to it, or clamp it.",
    ("log", "log2", "log10", "log1p"): "Keep its argument above zero, or use log_softmax.",
    ("sqrt",): "Keep its argument from going below zero, with clamp_min.",
    ("pow",): "A negative base needs a whole exponent, and zero one that is not negative.",
    ("mean",): "The mean of an empty selection is NaN: sum it, and divide by a count clamped to 1.",
    ("std", "var", "std_mean", "var_mean"): (
        "The variance of one value is NaN. If a batch can have one sample, pass drop_last=True\n"
        "or correction=0."
    ),
    ("_ctc_loss", "_cudnn_ctc_loss"): (
        "The loss is infinite if a target needs more frames than its input has: drop such\n"
        "samples, or pass zero_infinity=True."
    ),
    ("exp", "expm1"): "Subtract the maximum first, or use logsumexp or softplus.",
    ("nll_loss_forward", "nll_loss2d_forward"): (
        "If a batch is empty or all its labels are ignore_index, the loss is a mean of nothing:\n"
        "drop such batches, or sum the loss and divide by the count, clamped to 1."
    ),
    ("SqrtBackward0",): "The slope of sqrt is infinite at zero: add an epsilon inside it.",
    (
        "PowBackward0",
    ): "The slope of a power below 1 is infinite at zero: add an epsilon inside it.",
    ("LinalgEighBackward0", "LinalgSvdBackward0"): (
        "The vectors have no gradient where two eigenvalues or singular values are equal:\n"
        "add a little noise to the matrix, or use only the values."
    ),
    ("AcosBackward0", "AsinBackward0"): "Its slope is infinite at -1 and 1: clamp inside those.",
}


class Explanation(NamedTuple):
    """An `Explanation` holds the message, fix, site and evidence for a NaN's origin."""

    message: str
    fix: str
    site: Site
    evidence: dict[str, Any]


def site_in(role: str, found: dict[str, Any]) -> Site:
    """Build a finding's `Site` from the stack, operator and layer in a retry's result."""
    stack = stacks.from_rows(found["stack"])
    site = stacks.site_of(role, stack, found.get("operator", ""), layer=found.get("layer", ""))
    return replace(site, source=found["source"])


def explain(origin: dict[str, Any], subject: Subject) -> Explanation:
    """Return the message, fix, site and evidence for the NaN origin that a retry found."""
    value, operator, holder = origin["value"], origin["operator"], origin["holder"]
    site = site_in("read" if origin["was_held"] else "began", origin)
    step = f" of step {subject.step.number}" if subject.step else ""
    evidence = {"origin": origin["phase"], **subject.about_samples(origin.get("rows", ()))}
    is_data = holder.startswith("batch")
    if is_data:
        evidence["batch_place"] = holder
    if origin["was_held"] and is_data and subject.was_overwritten:
        del evidence["origin"]
        message = (
            f"{holder}{step} holds {value} now. That batch was changed in place, so it is not "
            "known whether the loader gave it so."
        )
        return Explanation(message, _IN_PLACE, site, evidence)
    if origin["was_held"]:
        evidence["origin"] = "input" if is_data else "weight"
        fix = "Clean or drop that sample." if is_data else "Check how it was made or loaded."
        return Explanation(
            f"It came in with {holder}{step}, which already held {value}.", fix, site, evidence
        )
    layer = f" in layer {site.layer}" if site.layer else ""
    is_guess = operator != CUSTOM_KERNEL and holder == PYTHON_NUMBER
    began = "may have begun" if is_guess else "began"
    message = f"It {began} in {_PHASES[origin['phase']]}{step}: {operator}{layer} made {value}"
    fix = next((text for names, text in _ADVICE.items() if operator.rstrip("_") in names), "")
    if operator == CUSTOM_KERNEL:
        message += f" in a tensor that was finite at {stacks.location(site)}"
        fix = "Look at the kernel that is given this tensor next, and at the values that it gets."
    elif is_guess:
        message += (
            f" from one that it was given as {holder}. The retry has such numbers as they were "
            "after the step, so that one may be an effect"
        )
        fix = "Look at where that number is worked out, such as a learning rate's schedule."
    elif holder:
        message += f" from an infinity {'in' if is_data else 'of'} {holder}"
        fix = "If that is a mask, leave at least one place of each row unmasked."
    else:
        message += " from finite values"
        if origin["dtype"] == "float16" and origin["phase"] == UPDATE:
            fix = _HALF_WEIGHTS
        elif origin["dtype"] == "float16" and value != "a NaN":
            fix = (
                f"{fix}\nfloat16 ends at 65504: run this line in float32, or use bfloat16.".strip()
            )
    fix = fix or f"Keep the arguments of {operator} at {stacks.location(site)} where it is finite."
    if origin.get("rows"):
        fix += "\nWithout that sample the step is finite, so drop it if it is at fault."
    return Explanation(f"{message}.", fix, site, evidence)


def after_a_race(earlier: Sequence[Finding]) -> list[str]:
    """Return a note that blames a crash or a NaN on an earlier finding, or an empty list.

    The finding must be of a kind that can make bad values, such as a race.
    """
    kinds = (*RACE_KINDS, "batch-not-ready", "batch-overwritten", "uninitialized-read")
    causes = (each for each in earlier if each.kind in kinds)
    if (cause := next(causes, None)) is None:
        return []
    return [f"The {cause.kind} found at step {cause.step} can make such values. Fix that first."]
