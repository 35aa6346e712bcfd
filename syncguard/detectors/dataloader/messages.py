"""Turns what a probe saw into a finding."""

from __future__ import annotations

import inspect
from typing import Any

from syncguard.base import stacks
from syncguard.detectors.dataloader.probe import Hit
from syncguard.findings import Finding, Frame, Site
from syncguard.replay.operator_trace import OperatorTrace

REPEATS = 2
DURING_STEP = -1
"""For `Hit.steps`: the batch changed before the next one was even asked for."""

_WAIT = """\
Before handing the batch over, make the compute stream wait for the loader's:
torch.cuda.current_stream().wait_stream(loader_stream)
tensor.record_stream(torch.cuda.current_stream())"""
_RELEASE = """\
Release a buffer after its step, not when it is handed out. Once the step is queued,
record an event on the compute stream and have the writer wait for it: wait_event on a
stream, or event.synchronize() before telling another thread or process.
For a new tensor made on the loader's stream:
tensor.record_stream(torch.cuda.current_stream())"""
_SECOND_BUFFER = """\
Give the writer a second buffer, or hand over a copy.
A buffer is free only when the next batch has been asked for."""
_EVENT = """\
Record an event after the upload, and call event.synchronize() before writing there again.
Or drop non_blocking=True, or use a new pinned tensor each time."""


def loader_finding(hit: Hit, loader: object, operator_trace: OperatorTrace | None) -> Finding:
    delay_ms = round(1e3 * hit.delay_s)
    sites = tuple(site for site in hit.sites if site.line) or _loader_site(loader)
    evidence: dict[str, Any] = {"field": hit.field} if hit.field else {}
    if hit.kind == "early-host-write":
        message = "The CPU overwrites pinned memory whose upload, a step earlier, may be queued."
        fix, rows = _EVENT, [(f"stream delayed by {delay_ms} ms after the upload", REPEATS)]
    elif hit.kind == "batch-not-ready":
        message = f"The loader hands over {hit.field} while its stream may still be writing it."
        fix = _WAIT
        rows = [(f"loader's stream delayed by {delay_ms} ms", REPEATS), ("the same, waited for", 0)]
    elif hit.steps == DURING_STEP:
        message = f"Something else writes to {hit.field} while the step is using it."
        fix, rows = _SECOND_BUFFER, [("the loader's memory, after a check", REPEATS)]
    else:
        message = (
            f"The memory of {hit.field} is written again, {hit.steps} "
            f"{'batch' if hit.steps == 1 else 'batches'} later, while its step may still read it."
        )
        fix = _RELEASE
        rows = [(f"read {delay_ms} ms late", REPEATS), ("read waited for before the fetch", 0)]
    evidence["replays"] = [{"name": name, "wrong": n, "runs": REPEATS} for name, n in rows]
    if operator_trace is not None and (read := operator_trace.first_reads.get(hit.field)):
        sites += (stacks.site_of("read", read),)
    return Finding(kind=hit.kind, message=message, fix=fix, sites=sites, evidence=evidence)


def _loader_site(loader: Any) -> tuple[Site, ...]:
    """Where a generator is paused, or else where an iterator of the user's is defined."""
    while inspect.isgenerator(getattr(loader, "gi_yieldfrom", None)):
        loader = loader.gi_yieldfrom
    if (frame := getattr(loader, "gi_frame", None)) is not None:
        code, line = frame.f_code, frame.f_lineno
    elif (code := getattr(getattr(type(loader), "__next__", None), "__code__", None)) is not None:
        line = code.co_firstlineno
    else:
        return ()
    if not stacks.is_users(code.co_filename):
        return ()
    return (stacks.site_of("handed over", [Frame(code.co_filename, line, code.co_name)]),)
