"""This module puts a finding's evidence into words, for the console and the HTML report alike.

Evidence may come from a file that another release wrote, so no key is assumed to be
there or to have the usual type.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from syncguard.findings import BETWEEN_BATCHES, Finding, Site
from syncguard.reporting.ignore import rule_for
from syncguard.reporting.paths import where
from syncguard.reporting.text import Row, listed, number, printable, printable_lines

_PLAIN_ROWS = {
    "field": "field",
    "bad_value": "bad value",
    "valid_range": "valid range",
    "batch_place": "in the batch",
    "sample": "sample",
    "kernel": "kernel",
    "found_by": "found by",
    "markers": "markers",
    "error": "CUDA said",
}
"""This maps each evidence key whose value is shown unformatted to the label of its row."""
_FORMATTED_KEYS = frozenset(
    {"notes", "ranks", "replays", "value_name", "values", "value_count", "without_delay"}
    | {"delay_ms", "method", "tried", "batch_file", "threads", "gpu_busy", "seconds"}
    | {"count", "wait_ms", "cost_ms", "step_ms", "cause", "library", "library_function", "verdict"}
    | {"dataset_indices", "origin", "lanes", "odd_ranks", "silent", "metrics"}
    | {"tensors", "tensor_count", "steps", "wants_determinism", "operands"}
)
"""These keys are shown in a form of their own, or not at all. Any other key gets a plain row."""
_NUMBER_KEYS = ("value_count", "tensor_count", "seconds", "delay_ms")
METHODS = {"launches": "CUDA launches", "operators": "PyTorch operators"}
_OTHER_VALUE_CHARS = 200


def items(finding: Finding, key: str) -> list[Any]:
    """Return the evidence under a key as a list, which is empty if the key is missing."""
    value = finding.evidence.get(key)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or value == "" else [value]


def amount(finding: Finding, key: str) -> float | None:
    """Return the evidence under a key as a number, or None unless its magnitude is below 1e18."""
    return _as_number(finding.evidence.get(key))


def _as_number(value: object) -> float | None:
    """Return a number or numeric text as a number, or None unless its magnitude is below 1e18."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.isdecimal() else float(value)
    return value if isinstance(value, int | float) and abs(value) < 1e18 else None  # NaN too


def words(finding: Finding, key: str) -> str:
    """Return the evidence under a key as text, which is empty if the key is missing."""
    value = finding.evidence.get(key)
    return "" if value is None else str(value)


def ranks(finding: Finding) -> list[int]:
    """Return every rank that saw the finding, in order."""
    stored = map(_as_number, items(finding, "ranks"))
    return sorted({finding.rank, *(int(rank) for rank in stored if rank is not None)})


def when(finding: Finding) -> str:
    """Return a phrase such as "at step 12 (train, batch 3, rank 0)"."""
    seen_on = ranks(finding)
    rank = f"rank{'s' if len(seen_on) > 1 else ''} {listed(seen_on, 8)}"
    is_between = finding.batch_index == BETWEEN_BATCHES
    batch = "between batches" if is_between else f"batch {finding.batch_index}"
    return printable(f"at step {finding.step} ({finding.loop}, {batch}, {rank})")


def site_heading(site: Site) -> str:
    """Return one line that names a site, with its operation, layer and stream where known."""
    place = where(site) if site.line else "no Python line"
    if site.library is not None and not library_heading(site):
        place += f" [{site.library.release}]"
    operation = f" ({site.operation})" if site.operation else ""
    layer = f", in layer {site.layer}" if site.layer else ""
    article = "the " if site.lane in ("host", "default stream") else ""
    lane = f", on {article}{site.lane}" if site.lane else ""
    return printable(f"{place}{operation}{layer}{lane}")


def library_heading(site: Site) -> str:
    """Return a heading for the library line that a site's line called into, or "" if none."""
    if site.library is None or site.innermost_line == (site.file, site.line):
        return ""
    return printable(f"-> {where(site.library)} [{site.library.release}]")


def site_rows(sites: Iterable[Site]) -> list[Row]:
    """Return a row for each site, labelled with its role and holding its source lines."""
    return [(site.role, "\n".join(_site_lines(site))) for site in sites]


def _site_lines(site: Site) -> list[str]:
    lines = [site_heading(site), printable(site.source.strip())]
    if site.library is not None and (heading := library_heading(site)):
        lines += [heading, f"   {printable(site.library.source)}"]
    return lines


def fact_rows(finding: Finding) -> list[Row]:
    """Return a labelled row for each piece of evidence that is not a table or a remark."""
    rows = [(label, words(finding, key)) for key, label in _PLAIN_ROWS.items()]
    total = int(amount(finding, "value_count") or 0)
    if values := items(finding, "values"):
        rows.append(("reached", listed(values, 8, total)))
    if tensors := items(finding, "tensors"):
        rows.append(("differ", listed(tensors, 8, int(amount(finding, "tensor_count") or 0))))
    rows.append(("tensors there", "\n".join(map(printable, items(finding, "operands")))))
    rows.append(("tried", "\n".join(map(printable, items(finding, "tried")))))
    if (seconds := amount(finding, "seconds")) is not None:
        rows.append(("stalled", f"{number(round(seconds, 1))} s with no progress"))
    if (busy := finding.evidence.get("gpu_busy")) is not None:
        rows.append(("GPU", "still has work queued" if busy else "idle"))
    if batch_file := words(finding, "batch_file"):
        rows.append(("batch", f"{printable(batch_file)} (holds training data; not uploaded)"))
    if delay_ms := amount(finding, "delay_ms"):
        method = METHODS.get(words(finding, "method"))
        inserted = f", inserted at {method}" if method else ""
        rows.append(("delay", f"{number(round(delay_ms, 1))} ms{inserted}"))
    rows += _other_rows(finding)
    return [(printable(label), printable_lines(text)) for label, text in rows if text]


def _other_rows(finding: Finding) -> list[Row]:
    """Return a short row for each unknown key and unreadable number, so that none is hidden."""
    rows = []
    for key, value in finding.evidence.items():
        is_unknown = key not in _PLAIN_ROWS and key not in _FORMATTED_KEYS
        is_unreadable = key in _NUMBER_KEYS and _as_number(value) is None
        if (is_unknown or is_unreadable) and value is not None:
            text = printable(value)
            cut = text[:_OTHER_VALUE_CHARS] + ("..." if len(text) > _OTHER_VALUE_CHARS else "")
            rows.append((str(key).replace("_", " ")[:24], cut))
    return rows


def replay_table(finding: Finding) -> list[list[str]]:
    """Return a heading and one row for each kind of replay, or nothing if there was none."""
    replays = [replay for replay in items(finding, "replays") if isinstance(replay, Mapping)]
    if not replays:
        return []
    table = [["replay", printable(words(finding, "value_name") or "value"), "wrong"]]
    if finding.kind == "batch-overwritten":  # its rows are looks at the batch, and not replays
        table = [["looked at", "", "changed"]]
    values = _told_apart([replay.get("value") for replay in replays])
    for replay, shown in zip(replays, values, strict=True):
        wrong = f"{replay.get('wrong', '?')} of {replay.get('runs', '?')}"
        table.append([printable(replay.get("name", "")), shown, printable(wrong)])
    if not any(row[1] for row in table[1:]):
        return [[name, wrong] for name, _, wrong in table]
    return table


def lanes(finding: Finding) -> list[Mapping[str, Any]]:
    """Return the rows of a finding about ranks, one for each set of ranks that agree."""
    return [lane for lane in items(finding, "lanes") if isinstance(lane, Mapping)]


def lane_table(finding: Finding) -> list[list[str]]:
    """Return a heading and one row for each set of ranks that agree, or nothing."""
    keys = ("ranks", "doing", "where", "batches")
    rows = [[printable(lane.get(key, "")) for key in keys] for lane in lanes(finding)]
    return [["", "collective", "at", "has run"], *rows] if rows else []


def _told_apart(values: list[object]) -> list[str]:
    """Return the values as rounded text, or in full if rounding would make two look the same."""
    rounded = ["" if value is None else number(value) for value in values]
    exact = ["" if value is None else printable(value) for value in values]
    return rounded if len(set(rounded)) == len(set(exact)) else exact


def remarks(finding: Finding) -> list[str]:
    """Return the whole sentences that follow the evidence."""
    sentences = []
    without_delay = finding.evidence.get("without_delay")
    if without_delay:
        sentences.append("It also showed with no delay, so earlier steps may have gone wrong too.")
    elif without_delay is not None:
        sentences.append(
            "It showed only with a delay. That does not clear earlier steps: "
            "a busy GPU has the same effect."
        )
    return sentences + [printable_lines(note) for note in items(finding, "notes")]


def thread_stacks(finding: Finding) -> list[Row]:
    """Return the name and the stack of each thread in a hang."""
    threads = finding.evidence.get("threads")
    if not isinstance(threads, Mapping):
        return []
    return [(printable(name), printable_lines(stack)) for name, stack in threads.items()]


def ignore_option(findings: Iterable[Finding]) -> str:
    """Return the `ignore=[...]` that silences these findings, as both Python and TOML read it."""
    rules = [json.dumps(rule, ensure_ascii=False) for rule in map(rule_for, findings)]
    return "ignore=[" + ",\n        ".join(dict.fromkeys(rules)) + "]"
