"""Merges the evidence of a breadcrumb, the progress markers and a retry into one `Fault`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from syncguard.base import stacks
from syncguard.detectors.crashes import culprits
from syncguard.detectors.crashes.launch_log import Launch
from syncguard.detectors.crashes.ring_buffer import Crumb
from syncguard.findings import Site
from syncguard.retry import origins
from syncguard.retry.launcher import Retry
from syncguard.retry.operands import Operand


@dataclass(frozen=True)
class Fault:
    """A `Fault` is the launch that failed, with its bad value and valid range if known."""

    site: Site
    found_by: str
    noun: str = ""
    bad_value: float | None = None
    low: float = 0
    high: float = 0
    operands: Sequence[Operand] = ()
    """These describe the failed launch's tensors. They are known only if a retry got to that
    launch.
    """
    operands_at: str = ""
    """This is the source location at which the retry recorded `operands`, if that differs from the
    failed launch's innermost line. Otherwise it is "".
    """
    is_retrys: bool = False
    """This is True if the retry found or confirmed this fault."""


def best(crumb: Crumb | None, launch: Launch | None, retry: Retry) -> Fault | None:
    """Return the `Fault` from the best evidence: a breadcrumb, else the markers, else the retry.

    `launch` is the launch that the markers blame. Return None if there is no evidence.
    """
    if crumb is not None:
        return _from_crumb(crumb, retry)
    if launch is not None:
        return _from_markers(launch, retry)
    return _from_retry(retry.fault, retry) if retry.fault else None


def _from_retry(found: dict[str, Any], retry: Retry) -> Fault:
    fault = Fault(origins.site_in("failed", found), retry.how, is_retrys=found is retry.fault)
    if "bad_value" not in found:
        return replace(fault, operands=[Operand(*each) for each in found.get("operands", ())])
    return replace(fault, **{name: found[name] for name in ("noun", "bad_value", "low", "high")})


def _confirmed(fault: Fault, by: Fault) -> Fault:
    if not by.is_retrys:
        return fault
    return replace(fault, found_by=f"{fault.found_by}; confirmed by {by.found_by}", is_retrys=True)


def _from_crumb(crumb: Crumb, retry: Retry) -> Fault:
    site = stacks.site_of("failed", crumb.stack, crumb.operator, layer=crumb.layer)
    value = crumb.noun, crumb.bad_value, crumb.low, crumb.high
    fault = Fault(replace(site, source=crumb.source), "its breadcrumb", *value)
    retried = _from_retry(retry.fault, retry) if retry.fault else None
    if retried is None or stacks.location(retried.site) != stacks.location(site):
        return fault
    return _confirmed(fault, retried)


def _from_markers(launch: Launch, retry: Retry) -> Fault:
    """Return the `Fault` for the launch that the markers blame, with the retry's evidence added.

    The retry adds the launch's tensors. If it found a bad value, its own line is used instead.
    """
    site = culprits.site_of("failed", launch)
    fault = Fault(site, "progress markers")
    if (found := retry.fault or retry.at_the_culprit) is None:
        return fault
    retried = _from_retry(found, retry)
    if not retried.site.stack:  # autograd's thread has no line to give
        if not launch.is_backward:
            return fault
        retried = replace(retried, site=replace(site, operation=retried.site.operation))
    lines = {(frame.file, frame.line) for frame in retried.site.stack}
    if lines.isdisjoint([(site.file, site.line), site.innermost_line]):
        return fault if retried.bad_value is None else retried
    if retried.bad_value is not None:
        return _confirmed(replace(retried, found_by=fault.found_by), retried)
    is_elsewhere = retried.site.innermost_line != site.innermost_line
    place = stacks.location(retried.site.library or retried.site) if is_elsewhere else ""
    return _confirmed(replace(fault, operands=retried.operands, operands_at=place), retried)
