"""Turns a proven suspect into a finding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from syncguard.base.stacks import location
from syncguard.cuda.driver_calls import Kind
from syncguard.detectors.dataloader import loader_site
from syncguard.detectors.races.blame import Blame, stream_variable
from syncguard.detectors.races.builder import LocatedRace, RaceSide
from syncguard.detectors.recordings import gradients
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.detectors.recordings.touches import Suspect
from syncguard.findings import Finding, Site

Fields = Mapping[str, range]
"""This maps the name of each GPU tensor in a batch to its addresses."""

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
_OWN_GRADIENTS = """\
A parameter's .grad shares its memory with the graph's output. Before the first backward pass,
give each graphed parameter a gradient of its own, and keep it:
parameter.grad = torch.zeros_like(parameter)
optimizer.zero_grad(set_to_none=False)"""


def finding_for(suspect: Suspect, timeline: Timeline, batches: Mapping[int, Fields]) -> Finding:
    """Return the finding for a proven suspect. `batches` has each step's batch by its serial.

    A race between a step and code outside it, over a tensor of that step's batch, is the loader's.
    """
    late, early = suspect.late, suspect.early
    if suspect.kind == gradients.KIND:
        return _gradient_finding(timeline.site("overwritten", late))
    if suspect.kind == "stream-race" and timeline.is_in_step(late) != timeline.is_in_step(early):
        reader = late if timeline.is_in_step(late) else early
        fields = batches.get(timeline.latest_step(reader), {})
        field = next((name for name, span in fields.items() if suspect.address in span), "")
        if field and not (suspect.is_reuse and reader == early):
            return _batch_finding(suspect, timeline, field)
    evidence: dict[str, Any] = {"found_by": FOUND_BY}
    if timeline.entries[early].kind == Kind.SOURCE_CHANGED:
        evidence["notes"] = [
            "The write is not by a torch operator. It came before the second site."
        ]
    sides = _side(timeline, late), _side(timeline, early)
    race = LocatedRace(suspect.kind, *sides, reuses_memory=suspect.is_reuse, is_fixed_by_wait=True)
    return race.finding(evidence)


def _side(timeline: Timeline, index: int) -> RaceSide:
    """Return one of a race's two accesses, with its stream's variable name read from the source.

    A recording has no other way to know a stream's name.
    """
    side = timeline.side(index)
    return replace(side, variable=stream_variable(side.stack))


def _batch_finding(suspect: Suspect, timeline: Timeline, field: str) -> Finding:
    """Return the finding for a race between a step and the loader that fills its batch."""
    is_not_ready = timeline.is_in_step(suspect.early)
    filled, read = (suspect.late, suspect.early) if is_not_ready else (suspect.early, suspect.late)
    sites = (timeline.site("filled", filled), timeline.site("read", read))
    kind, fix = "batch-overwritten", _RECORD_STREAM if suspect.is_reuse else RELEASE
    message = f"{field} is written again while {location(sites[1])} may still read it."
    if is_not_ready:
        kind, fix = "batch-not-ready", _WAIT
        message = f"The loader hands over {field} while its stream may still be writing it."
    blame = Blame.of(kind, sites)
    evidence = {"field": field, "found_by": FOUND_BY, **blame.evidence}
    return Finding(
        kind=kind, message=message, fix=blame.preface + fix, sites=sites, evidence=evidence
    )


def _gradient_finding(graph: Site) -> Finding:
    return Finding(
        kind=gradients.KIND,
        message="A CUDA graph overwrites the gradients accumulated so far, and doubles its own.",
        fix=_OWN_GRADIENTS,
        sites=(graph,),
        evidence={"found_by": "a recording of real steps, in which a gradient is added to itself"},
    )


def refill_finding(field: str, read: Site, loader: object) -> Finding:
    """Return the finding for a batch that another process refills too soon."""
    return Finding(
        kind="batch-overwritten",
        message=f"Another process writes {field} again while {location(read)} may still read it.",
        fix=RELEASE,
        sites=(*loader_site(loader), read),
        evidence={"field": field, "found_by": FOUND_BY},
    )
