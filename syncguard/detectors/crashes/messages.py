"""Turns a crash into a finding. It names a line only where a breadcrumb or a retry gives one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from syncguard.base import stacks
from syncguard.detectors.crashes import saved_batch
from syncguard.detectors.crashes.retry.launcher import Retry
from syncguard.detectors.crashes.ring_buffer import Crumb, StepRecord
from syncguard.findings import Finding, Frame, Site

_HINTS = {
    "embedding": "Keep ids and positions within the table. After adding tokens, call\n"
    "model.resize_token_embeddings(len(tokenizer))",
    "nll_loss": "Labels run from 0 to one less than the number of classes.\n"
    "Mark those to leave out with ignore_index.",
    "binary_cross_entropy": "Look for a NaN in the inputs. Prefer the loss that takes logits.",
    "multinomial": "Look for a NaN, an infinity or a row of zeros in the probabilities.",
}
_RACE = (
    "The fault came back only without launch blocking, so a race is likely.\n"
    "Run with every_n_steps=1 to look for it."
)


@dataclass(frozen=True)
class Fault:
    site: Site
    noun: str = ""
    bad_value: float | None = None
    low: float = 0
    high: float = 0


def fault_in_crumb(crumb: Crumb) -> Fault:
    site = replace(stacks.site_of("failed", crumb.stack, crumb.operator), source=crumb.source)
    return Fault(site, crumb.noun, crumb.bad_value, crumb.low, crumb.high)


def fault_in_retry(found: dict[str, Any]) -> Fault:
    stack = [Frame(*each) for each in found["stack"]]
    site = stacks.site_of("failed", stack, found.get("operator", ""))
    site = replace(site, source=found["source"])
    if "bad_value" not in found:
        return Fault(site)
    return Fault(site, found["noun"], found["bad_value"], found["low"], found["high"])


def crash_finding(
    step: StepRecord | None,
    crumb: Crumb | None,
    retry: Retry,
    batch: Any = None,
    **evidence: Any,
) -> Finding:
    """`batch` is what `saved_batch.plain` gave."""
    retried = fault_in_retry(retry.fault) if retry.fault else None
    fault = fault_in_crumb(crumb) if crumb else retried
    evidence = {name: value for name, value in evidence.items() if value}
    if retry.tried:
        evidence["tried"] = retry.tried
    if fault is None:
        which = f"batch {step.batch_index}" if step else "a step"
        message = f"The GPU failed in {which}, and nothing that was tried could name the line."
        fix = ""
    else:
        agrees = retried is not None and stacks.where(retried.site) == stacks.where(fault.site)
        confirmed = f"; confirmed by {retry.how}" if agrees else ""
        evidence["found_by"] = f"its breadcrumb{confirmed}" if crumb else retry.how
        message = _state(fault, batch, evidence)
        general = "Keep the values within the valid range." if fault.noun else ""
        fix = _HINTS.get(fault.site.operation.removesuffix("_bag"), general)
    finding = Finding(
        kind="device-assert",
        message=message,
        fix=_RACE if retry.race_likely else fix,
        sites=(fault.site,) if fault else (),
        evidence=evidence,
    )
    if step is None:
        return finding
    return replace(finding, loop=step.loop, step=step.number, batch_index=step.batch_index)


def _state(fault: Fault, batch: Any, evidence: dict[str, Any]) -> str:
    if fault.bad_value is None:
        return f"A kernel launched at {stacks.where(fault.site)} failed on the GPU."
    value, valid = _number(fault.bad_value), f"{_number(fault.low)} to {_number(fault.high)}"
    evidence["bad_value"] = fault.bad_value if isinstance(fault.bad_value, int) else value
    evidence["valid_range"] = valid
    counted = fault.noun.startswith("count") or fault.noun == "condition"
    if not counted and (place := saved_batch.place_of(fault.bad_value, batch)):
        evidence["batch_place"] = place
    noun, operator = fault.noun.capitalize(), fault.site.operation
    return f"{noun} {value} is out of range for {operator} (valid: {valid})."


def _number(value: float) -> str:
    return str(int(value)) if abs(value) < 2**63 and value == int(value) else f"{value:g}"
