"""Turns a proven suspect into a finding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from syncguard.base.stacks import where
from syncguard.cuda.driver_calls import Kind
from syncguard.detectors.dataloader import loader_site
from syncguard.detectors.races import messages as races
from syncguard.detectors.watching.ordering import Suspect
from syncguard.detectors.watching.timeline import Timeline
from syncguard.findings import Finding, Site

Fields = Mapping[str, range]
"""Where each GPU tensor of a batch lies, by its name."""

FOUND_BY = "a recording of real steps, in which nothing orders the two"
_WAIT = """\
Before handing the batch over, make the compute stream wait for the loader's:
torch.cuda.current_stream().wait_stream(loader_stream)
tensor.record_stream(torch.cuda.current_stream())"""
RELEASE = """\
Release a buffer after its step, not when it is handed out. Once the step is queued,
record an event on the compute stream and have the writer wait for it: wait_event on a
stream, or event.synchronize() before telling another thread or process."""
_RECORD_STREAM = """\
Before handing over a tensor that was made on the loader's stream:
tensor.record_stream(torch.cuda.current_stream())"""


def finding_for(suspect: Suspect, timeline: Timeline, batches: Mapping[int, Fields]) -> Finding:
    """`batches` are by the serial of their step."""
    late, early = suspect.late, suspect.early
    if suspect.kind == "stream-race" and timeline.is_in_step(late) != timeline.is_in_step(early):
        reader = late if timeline.is_in_step(late) else early
        fields = batches.get(timeline.latest_step(reader), {})
        field = next((name for name, span in fields.items() if suspect.address in span), "")
        if field and not (suspect.is_reuse and reader == early):
            return _batch_finding(suspect, timeline, field)
    roles = races.ROLES[suspect.kind]
    sites = (timeline.site(roles[0], late), timeline.site(roles[1], early))
    evidence: dict[str, Any] = {"found_by": FOUND_BY}
    if timeline.entries[early].kind == Kind.SOURCE_CHANGED:
        if not sites[1].line:
            sites = (sites[0], Site(roles[1], "<unknown>", 0, "<unknown>", lane="host"))
        evidence["notes"] = [
            "The write is not by a torch operator. It came before the second site."
        ]
    return Finding(
        kind=suspect.kind,
        message=races.REUSED if suspect.is_reuse else races.MESSAGES[suspect.kind],
        fix=_fix(suspect, *sites),
        sites=sites,
        evidence=evidence,
    )


def _fix(suspect: Suspect, late: Site, early: Site) -> str:
    if suspect.kind != "stream-race":
        return races.host_fix(suspect.kind, late, early)
    if races.is_collective(late):
        return races.collective_fix(late, early)
    wait = races.wait_fix(late, early, _stream(early), _stream(late))
    if suspect.is_reuse:
        return f"{races.reuse_fix(late, _stream(late))}\nOr, {wait[0].lower()}{wait[1:]}"
    return wait


def _stream(site: Site) -> str:
    is_default = site.lane == "default stream"
    return "torch.cuda.default_stream()" if is_default else site.lane.replace(" ", "_")


def _batch_finding(suspect: Suspect, timeline: Timeline, field: str) -> Finding:
    evidence = {"field": field, "found_by": FOUND_BY}
    if timeline.is_in_step(suspect.early):
        sites = (timeline.site("filled", suspect.late), timeline.site("read", suspect.early))
        message = f"The loader hands over {field} while its stream may still be writing it."
        return Finding(
            kind="batch-not-ready", message=message, fix=_WAIT, sites=sites, evidence=evidence
        )
    sites = (timeline.site("filled", suspect.early), timeline.site("read", suspect.late))
    return Finding(
        kind="batch-overwritten",
        message=f"{field} is written again while {where(sites[1])} may still read it.",
        fix=_RECORD_STREAM if suspect.is_reuse else RELEASE,
        sites=sites,
        evidence=evidence,
    )


def refill_finding(field: str, read: Site, loader: object) -> Finding:
    return Finding(
        kind="batch-overwritten",
        message=f"Another process writes {field} again while {where(read)} may still read it.",
        fix=RELEASE,
        sites=(*loader_site(loader), read),
        evidence={"field": field, "found_by": FOUND_BY},
    )
