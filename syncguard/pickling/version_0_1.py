"""This module reads the guards that version 0.1.0 pickled, which hold a whole monitor.

Unpickling such a guard gives objects that carry the attributes of that version, whatever their
classes have today. They are only read here, through `vars`, and then dropped. So the attributes of
today's classes are free to change, but each class that the pickles name must stay importable. The
classes whose modules are gone have placeholders in `removed_modules`.
"""

from __future__ import annotations

from typing import Any

from syncguard.pickling.record import GuardRecord
from syncguard.reporting.json_format import to_record
from syncguard.reporting.reporter import SavedReport

_PRIVATE_ATTRIBUTES = (
    "_monitor",
    "_wrapped",
    "_attached",
    "_seams",
    "_hooks",
    "_module",
    "_dirpath",
)


def read(state: dict[str, Any]) -> tuple[GuardRecord, dict[str, Any]]:
    """Return the record of a guard that version 0.1.0 pickled, and its other attributes."""
    monitor = vars(state["_monitor"])
    publisher = vars(monitor["publisher"] if "publisher" in monitor else monitor["verdicts"])
    report, resumed = vars(publisher["report"]), monitor["resumed"]
    record = GuardRecord(
        format=1,
        options=vars(monitor["options"]),
        state_dict={
            "format": 1,
            "checks": resumed.get("checks", 0) + report["checks"],
            "findings": resumed.get("findings", 0) + len(report["findings"]),
            "noise": resumed.get("noise", {}),
        },
        name=monitor["_name"],
        report=_saved_report(report, vars(publisher["reporter"])),
    )
    return record, {name: state[name] for name in state if name not in _PRIVATE_ATTRIBUTES}


def _saved_report(report: dict[str, Any], reporter: dict[str, Any]) -> SavedReport:
    """Return the report in the form that the files of the same version have."""
    return SavedReport(
        findings=[to_record(finding) for finding in report["findings"]],
        summary={
            "format": 1,
            "checks": report["checks"],
            "skipped": report["skipped"],
            "cuda_checked": report["cuda_checked"],
            "coverage": vars(report["_coverage"]),
            "run": {"id": reporter["run_id"]},
        },
        rules=[vars(rule)["text"] for rule in vars(reporter["_silencer"])["_rules"]],
    )
