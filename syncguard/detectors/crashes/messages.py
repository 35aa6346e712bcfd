"""Words the finding for a crash, citing only lines that a breadcrumb, markers or a retry found."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from syncguard.base import stacks
from syncguard.detectors.crashes import culprits, faults, illegal_access
from syncguard.detectors.crashes.culprits import Marked
from syncguard.detectors.crashes.faults import Fault
from syncguard.detectors.crashes.ring_buffer import Crumb
from syncguard.findings import BETWEEN_BATCHES, Finding
from syncguard.retry import origins, saved_batch
from syncguard.retry.launcher import Retry
from syncguard.retry.saved_batch import Holder
from syncguard.retry.subject import Subject

_HINTS = {
    "nll_loss": "Labels run from 0 to one less than the number of classes.\n"
    "Mark those to leave out with ignore_index.",
    "binary_cross_entropy": "Inputs and targets must lie from 0 to 1. "
    "Prefer the loss that takes logits.",
    "multinomial": "Each row of probabilities must be finite, not negative, and not all zeros.",
}
_POSITIONS, _TOKENS = re.compile(r"wpe|(^|_)pos"), re.compile(r"wte|word|tok(?!en_type)|^shared$")
_ILLEGAL_ACCESS = "illegal memory access"
_FAULTS = {
    "device-side assert": "an assert",
    _ILLEGAL_ACCESS: "an illegal memory access",
    "global/shared address space": "an illegal memory access",  # the address was far out of range
    "misaligned address": "a misaligned access",
    "illegal instruction": "an illegal instruction",
}
"""This maps phrases in CUDA's error messages to a finding's wording of the fault. A library's own
error may have none of the phrases.
"""
_NOT_MARKED = Marked()
_RACE = (
    "The fault came back only without launch blocking, so a race is likely.\n"
    "Run with every_n_steps=1 to look for it."
)


def crash_finding(
    subject: Subject,
    crumb: Crumb | None,
    retry: Retry,
    traced: Sequence[Subject] = (),
    marked: Marked = _NOT_MARKED,
    **evidence: Any,
) -> Finding:
    """Return the finding for a crash.

    `traced` has the steps in which the retry looked for a NaN.
    """
    fault, launch = faults.best(crumb, marked.culprit, retry), marked.culprit
    evidence["tried"] = retry.tried
    if marked.remark and (fault is None or (launch and fault.bad_value is None)):
        evidence["markers"] = marked.remark
    evidence = {name: value for name, value in evidence.items() if value}
    how = _how(f"{evidence.get('error', '')} {(retry.fault or {}).get('error', '')}")
    rows: list[int] = []
    if fault is None:
        sites = tuple(culprits.site_of("candidate", each) for each in marked.candidates)
        message, fix = f"{_failure(subject, how)}{_among(len(sites), retry)}.", ""
    else:
        evidence |= {"found_by": fault.found_by} | ({"kernel": launch.name} if launch else {})
        message = _state(fault, how, evidence)
        sites = (fault.site, *(culprits.forward_site(launch) if launch else ()))
        is_illegal = how == _how(_ILLEGAL_ACCESS)
        likely = illegal_access.suspicion(fault.operands if is_illegal else (), subject.batch)
        fix, retried = likely.fix or _advice(fault), retry.fault if fault.is_retrys else None
        if likely.field is not None:
            rows = _place([likely.field], subject.batch, evidence)
        else:
            rows = _locate(fault, crumb, retried, subject.batch, evidence)
    is_non_finite = fault is not None and not math.isfinite(fault.bad_value or 0)
    if is_non_finite and retry.origin is not None:
        trace = retry.origin["trace"]
        source = traced[trace] if traced else Subject(None) if trace else subject
        explained = origins.explain(retry.origin, source)
        message, fix, sites = (
            f"{message}\n{explained.message}",
            explained.fix,
            (*sites, explained.site),
        )
        evidence |= explained.evidence
    else:
        evidence |= subject.about_samples(rows)
        message += f"\n{origins.NOT_TRACED}" if is_non_finite else ""
    finding = Finding(
        kind="device-assert",
        message=message,
        fix=_RACE if retry.race_likely else fix,
        sites=sites,
        evidence=evidence,
    )
    return subject.stamp(finding)


def names_a_fault(error: str) -> bool:
    """Return whether an error says which kind of fault the GPU had."""
    return bool(_how(error))


def _how(error: str) -> str:
    """Return words such as " with an assert", or none if the error does not name its fault."""
    return next((f" with {name}" for words, name in _FAULTS.items() if words in error), "")


def _failure(subject: Subject, how: str) -> str:
    """Return the clause that says in which batch the GPU failed."""
    step = subject.step
    which = f"in batch {step.batch_index}" if step else "in a step"
    which = "between batches" if step and step.batch_index == BETWEEN_BATCHES else which
    return f"The GPU failed{how} {which}"


def _among(candidates: int, retry: Retry) -> str:
    """Return the clause that ends a crash's message when the failed launch is not known.

    It says how many kernels are candidates, or that no attempt found the line.
    """
    if not candidates:
        return ", and nothing that was tried could name the line" if retry.tried else ""
    which = "this kernel" if candidates == 1 else f"one of these {candidates} kernels"
    return f", most likely in {which}"


def _advice(fault: Fault) -> str:
    site, operation = fault.site, fault.site.operation.removesuffix("_bag")
    if operation != "embedding":
        return _HINTS.get(operation, "Keep the values within the valid range." * bool(fault.noun))
    table, rows = site.layer or "The table", _number(fault.high + 1)
    name, is_past_end = site.layer.rpartition(".")[2].lower(), (fault.bad_value or 0) > 0
    if is_past_end and _POSITIONS.search(name):
        return (
            f"{table} has {rows} positions, and this input needs more.\n"
            "Truncate the input, or use a model with a longer position table."
        )
    advice = f"{table} has {rows} rows. Keep the ids within it, or make it larger."
    if is_past_end and _TOKENS.search(name) and site.library:
        resizes = site.library.package == "transformers"
        advice += (
            "\nAfter adding tokens, call model.resize_token_embeddings(len(tokenizer))" * resizes
        )
    return advice


def _state(fault: Fault, how: str, evidence: dict[str, Any]) -> str:
    """Return the sentence that says what failed, and add its values to the evidence."""
    if fault.operands:
        evidence["operands"] = list(map(str, fault.operands))
        evidence |= {"tensors_at": fault.operands_at} if fault.operands_at else {}
    if fault.bad_value is None:
        name = evidence.get("kernel", "")  # a CUDA graph's is no identifier
        kernel = f"The kernel {name}" if name.isidentifier() else "A kernel"
        return f"{kernel} launched at {stacks.location(fault.site)} failed on the GPU{how}."
    value, valid = _number(fault.bad_value), f"{_number(fault.low)} to {_number(fault.high)}"
    evidence["bad_value"] = fault.bad_value if isinstance(fault.bad_value, int) else value
    evidence["valid_range"] = valid
    noun, operator = fault.noun.capitalize(), fault.site.operation
    return f"{noun} {value} is out of range for {operator} (valid: {valid})."


def _locate(
    fault: Fault,
    crumb: Crumb | None,
    retried: dict[str, Any] | None,
    batch: Any,
    evidence: dict[str, Any],
) -> list[int]:
    """Add the bad value's position in the batch to the evidence, and return the rows with it.

    A retry identifies the field, since it has corrected each field in turn. Without a retry, a
    field must have both of the breadcrumb's extremes.
    """
    if fault.bad_value is None or not math.isfinite(fault.bad_value):
        return []
    fields = saved_batch.fields_holding(fault.bad_value, saved_batch.fields(batch))
    if retried is not None and "fields" in retried:
        fields = [each for each in fields if each.path in retried["fields"]]
    else:
        fields = [each for each in fields if crumb is not None and crumb.could_be_of(each.tensor)]
    if not fields:
        return list(retried.get("rows", ())) if retried else []
    return _place(fields, batch, evidence)


def _place(fields: Sequence[Holder], batch: Any, evidence: dict[str, Any]) -> list[int]:
    """Add the bad value's batch positions to the evidence, and return its first field's rows."""
    evidence["batch_place"] = ", ".join(each.place for each in fields[:3])
    return fields[0].rows(saved_batch.row_count(saved_batch.fields(batch)))


def _number(value: float) -> str:
    return str(int(value)) if abs(value) < 2**63 and value == int(value) else f"{value:g}"
