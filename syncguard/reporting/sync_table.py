"""This module arranges host syncs as one table, with the user's code and the costliest first."""

from __future__ import annotations

from collections.abc import Sequence

from syncguard.findings import Finding
from syncguard.reporting import evidence
from syncguard.reporting.paths import file_and_line, library_caller, origin
from syncguard.reporting.text import Row, counted, number, printable

HEADING = ("calls", "cost", "where", "why", "verdict")
CAUTION = (
    "A cost is about what removing the sync would save. If that is not known, its wait is shown.\n"
    "A sync may also be what protects a loader's buffer: check again after removing one."
)
HIDES_A_RACE = "hides a race"
_SOURCE_CHARS = 44
_NOTABLE_SHARE = 0.05
"""Most steps have a few harmless syncs, so the table is printed only if they cost more than
this share of the step. The value is a judgement, which trades noise against a missed saving."""


def calls_per_step(syncs: Sequence[Finding]) -> float:
    """Return the number of host syncs in a step, for the loop that has the most."""
    loops = by_loop(syncs).values()
    return max((sum(evidence.amount(s, "count") or 0 for s in own) for own in loops), default=0)


def by_loop(syncs: Sequence[Finding]) -> dict[str, list[Finding]]:
    """Return each loop's syncs, one for each site."""
    loops = dict.fromkeys(sync.loop for sync in syncs)
    return {loop: one_per_site([sync for sync in syncs if sync.loop == loop]) for loop in loops}


def are_worth_printing(syncs: Sequence[Finding]) -> bool:
    """Return whether these syncs hide a race, or cost a notable share of the step.

    Otherwise the summary only counts them, and `syncguard report` has their table.
    """
    shares = (_cost_ms(sync) / (evidence.amount(sync, "step_ms") or 1e-9) for sync in syncs)
    return any(map(hides_a_race, syncs)) or sum(shares) > _NOTABLE_SHARE


def one_per_site(syncs: Sequence[Finding]) -> list[Finding]:
    """Return one host sync for each site, the costliest first.

    If a site has a finding that shows its sync to hide a race, that finding is the one returned.
    """
    chosen: dict[object, Finding] = {}
    for sync in syncs:
        key = sync.sites[0].innermost_line if sync.sites else id(sync)
        if key not in chosen or hides_a_race(sync):
            chosen[key] = sync
    return sorted(chosen.values(), key=_cost_ms, reverse=True)


def hides_a_race(sync: Finding) -> bool:
    return evidence.words(sync, "verdict") == HIDES_A_RACE


def totals(syncs: Sequence[Finding]) -> str:
    """Return a phrase such as "5 per train step at 2 sites", for the summary."""
    parts = []
    for loop, own in by_loop(syncs).items():
        often = f"{number(calls)} per {loop} step " if (calls := calls_per_step(own)) else ""
        parts.append(f"{often}at {counted(len(own), 'site')}")
    return printable("; ".join(parts))


def headline(syncs: Sequence[Finding]) -> str:
    """Return the line that says how often one loop waits, and what that costs."""
    syncs = one_per_site(syncs)
    calls = calls_per_step(syncs)
    times = "once" if calls == 1 else counted(calls, "time")
    often = f" {times} per {printable(syncs[0].loop)} step" if calls else ""
    cost = f" ({_cost(syncs)})" if any(map(_cost_ms, syncs)) else ""
    return f"the CPU waits for the GPU{often}{cost} at {counted(len(syncs), 'site')}"


def groups(syncs: Sequence[Finding]) -> dict[str, list[tuple[str, ...]]]:
    """Return the table's rows by title: the user's code, then each library with its caller."""
    by_title: dict[str, list[tuple[str, ...]]] = {"your code": []}
    for sync in one_per_site(syncs):
        by_title.setdefault(_owner(sync), []).append(_row(sync))
    return {title: rows for title, rows in by_title.items() if rows}


def place(sync: Finding) -> str:
    """Return the file and the line of a sync, which may be in a library."""
    if not (sync.sites and sync.sites[0].line):
        return "no Python line"
    return printable(file_and_line(origin(sync, sync.sites[0])))


def advice(syncs: Sequence[Finding]) -> list[Row]:
    """Return each distinct fix, with the places that it is for."""
    places: dict[str, list[str]] = {}
    for sync in one_per_site(syncs):
        if sync.fix:
            places.setdefault(sync.fix, []).append(place(sync))
    return [(", ".join(at), fix) for fix, at in places.items()]


def notes(syncs: Sequence[Finding]) -> list[str]:
    """Return the remarks of all these syncs, each once."""
    return list(dict.fromkeys(note for sync in syncs for note in evidence.remarks(sync)))


def _owner(sync: Finding) -> str:
    """Return the title of the group that a sync's row belongs to."""
    library = evidence.words(sync, "library")
    if not library:
        return "your code"
    caller = library_caller(sync)
    if sync.sites and sync.sites[0].library is not None:
        library = sync.sites[0].library.release
    return printable(library + (f", reached from {file_and_line(caller)}" if caller else ""))


def _row(sync: Finding) -> tuple[str, ...]:
    count, wait_ms = evidence.amount(sync, "count"), evidence.amount(sync, "wait_ms")
    site = sync.sites[0] if sync.sites else None
    code = evidence.words(sync, "library_function") or (site.source.strip() if site else "")
    if site is not None and site.library is not None:
        code = site.library.source or code
    if len(code) > _SOURCE_CHARS:
        code = code[: _SOURCE_CHARS - 3] + "..."
    return (
        printable(evidence.words(sync, "count")) if count is None else number(count),
        printable(evidence.words(sync, "wait_ms")) if wait_ms is None else _cost([sync]),
        printable(f"{place(sync)}  {code}".rstrip()),
        printable(evidence.words(sync, "cause") or sync.message),
        printable(evidence.words(sync, "verdict")),
    )


def _cost_ms(sync: Finding) -> float:
    """Return the milliseconds that removing a sync would save, or else the time that it waited."""
    cost_ms = evidence.amount(sync, "cost_ms")
    return (evidence.amount(sync, "wait_ms") or 0) if cost_ms is None else cost_ms


def _cost(syncs: Sequence[Finding]) -> str:
    is_a_wait = any(evidence.amount(sync, "cost_ms") is None for sync in syncs)
    total = sum(map(_cost_ms, syncs))
    return "<1 ms" if total < 1 else f"{total:,.0f} ms{' wait' * is_a_wait}"
