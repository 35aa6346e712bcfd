import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting.files import (
    MAX_FILE_BYTES,
    from_record,
    load_folder,
    read_folder,
    to_record,
)
from tests.reporting.samples import ALL, HANG, OWN_SYNC, RACE, checked_report, store

FORMAT_1 = Path(__file__).parent / "format1"


@pytest.fixture
def findings_file(tmp_path):
    store(tmp_path, [RACE, OWN_SYNC])
    return tmp_path / "findings-rank0.jsonl"


@pytest.mark.parametrize("finding", ALL, ids=lambda finding: finding.kind)
def test_a_finding_survives_json(finding):
    assert from_record(json.loads(json.dumps(to_record(finding)))) == finding


def test_a_line_has_the_records_names_and_one_more_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    store(tmp_path, [RACE])
    record = json.loads((tmp_path / "findings-rank0.jsonl").read_text())
    assert list(record) == [*(field.name for field in fields(Finding)), "run"]
    assert record["run"]["slurm_job"] == "4711"
    assert record["run"]["versions"]["torch"] == torch.__version__


def test_odd_evidence_becomes_strict_json():
    evidence = {"a": float("nan"), "b": np.int64(3), "c": Path("x"), "d": torch.ones(1), 5: (1,)}
    text = json.dumps(to_record(replace(RACE, evidence=evidence)), allow_nan=False)
    assert json.loads(text)["evidence"] == {"a": "nan", "b": 3, "c": "x", "d": "<Tensor>", "5": [1]}


def test_a_whole_report_survives_the_folder(tmp_path):
    report = checked_report(noise=float("inf"), limits=["graphs"], wall_seconds=2.5)
    report.skipped["busy"] = 2
    store(tmp_path, ALL, report, ignore=["hang", "batch-not-ready"])
    assert read_folder(tmp_path) == report


def test_files_of_format_1_still_open():
    folder = load_folder(FORMAT_1)
    race, sync = folder.report.findings
    assert (race.kind, race.step, race.evidence["ranks"]) == ("stream-race", 12, [0, 1])
    assert [(site.line, site.lane) for site in race.sites] == [
        (88, "side stream 1"),
        (93, "default stream"),
    ]
    assert race.sites[0].stack[1].function == "main"
    assert sync.evidence["wait_ms"] == 14.2
    assert (folder.report.checks, folder.report.cuda_checked) == (4, True)
    assert (folder.report._coverage.steps, folder.ranks, folder.warnings) == (100, [0, 1], [])


def test_restarts_add_up_and_ranks_stand_side_by_side(tmp_path):
    for rank in (0, 1, 10):
        store(tmp_path, [RACE] if rank else [], checked_report(checks=4), rank)
        store(tmp_path, [RACE] if rank else [], checked_report(checks=3), rank)
    report = read_folder(tmp_path)
    assert (report.checks, report._coverage.steps) == (7, 200)
    (finding,) = report.findings
    assert (finding.rank, finding.evidence["ranks"]) == (1, [1, 10])


def test_a_rule_is_unused_only_if_no_rank_needed_it(tmp_path):
    store(tmp_path, ignore=["hang", "stream-race"])
    store(tmp_path, [RACE], rank=1, ignore=["hang", "stream-race"])
    coverage = read_folder(tmp_path)._coverage
    assert (coverage.ignored, coverage.unused_rules) == (1, ["hang"])


def test_a_rank_that_checked_no_cuda_work_is_named(tmp_path):
    store(tmp_path)
    store(tmp_path, report=Report(), rank=1)
    assert "CUDA work on rank 1" in str(read_folder(tmp_path))


def test_reading_only_some_runs(tmp_path):
    store(tmp_path, [RACE], checked_report(checks=4))
    later = store(tmp_path, [HANG], checked_report(checks=3))
    report = read_folder(tmp_path, run_ids=[later.run_id])
    assert (report.findings, report.checks) == ([HANG], 3)
    assert read_folder(tmp_path, run_ids=[]) == Report()


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: data + b"\0" * 100,
    ],
    ids=["crlf", "bom", "blank lines", "no last newline", "zeros"],
)
def test_resaved_files_read_the_same(findings_file, resave):
    before = load_folder(findings_file.parent)
    for path in findings_file.parent.iterdir():
        path.write_bytes(resave(path.read_bytes()))
    assert load_folder(findings_file.parent) == before


def test_a_cut_off_line_is_skipped_and_does_not_damage_the_next(findings_file):
    findings_file.write_bytes(findings_file.read_bytes()[:-200])
    assert read_folder(findings_file.parent).findings == [RACE]
    store(findings_file.parent, [HANG])
    folder = load_folder(findings_file.parent)
    assert folder.report.findings == [RACE, HANG]
    (warning,) = folder.warnings
    assert "line 2 is cut off" in warning


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("pattern", ["findings-*", "summary-*"])
def test_a_file_that_is_not_utf_8_is_refused_by_name(findings_file, pattern, encoding):
    (path,) = findings_file.parent.glob(pattern)
    path.write_text(path.read_text().replace('"host": "', '"host": "é'), encoding=encoding)
    with pytest.raises(ValueError, match=f"{path.name}: it is not UTF-8 .*Save it as UTF-8"):
        read_folder(path.parent)


def test_nothing_is_appended_to_a_file_that_is_not_utf_8(findings_file, capsys):
    text = findings_file.read_text()
    findings_file.write_text(text, encoding="utf-16")
    store(findings_file.parent, [HANG])
    assert "findings-rank0.jsonl: it is not UTF-8" in capsys.readouterr().err
    assert findings_file.read_text(encoding="utf-16") == text
    findings_file.write_text(text)
    kinds = [finding.kind for finding in read_folder(findings_file.parent).findings]
    assert kinds == ["stream-race", "host-sync", "hang"]  # the summary remembers the hang


def test_a_folder_whose_only_bug_is_cut_off_does_not_read_as_clean(tmp_path):
    store(tmp_path)
    (tmp_path / "findings-rank0.jsonl").write_text(json.dumps(to_record(RACE))[:80])
    (finding,) = read_folder(tmp_path).findings
    assert finding.kind == "stream-race" and "cut off" in finding.message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format": 2, "sites": 5}', "format 2.*Upgrade syncguard"),
        ('{"kind": "hang"}', "missing required field `format`"),
        ('{"format": 1, "kind": "hang", "step": "x"}', "Expected `int`, got `str` - at `..step`"),
        ('{"format": 1, "kind": "hang", "sites": [3]}', "Expected `object`.* at `..sites.0.`"),
        ("kind,step", "one JSON object"),
        ("[1]", "Expected `object`, got `array`"),
        pytest.param('{"a":' * 100_000, "(recursion|Stack overflow)", id="deep"),
    ],
)
def test_a_line_that_is_no_finding_is_refused_by_number(findings_file, line, cause):
    findings_file.write_text(f"{findings_file.read_text()}{line}\n")
    with pytest.raises(ValueError, match=f"findings-rank0.jsonl, line 3: .*{cause}"):
        read_folder(findings_file.parent)


def test_a_newer_summary_is_refused(tmp_path):
    (tmp_path / "summary-rank0-a.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"summary-rank0-a\.json: it has format 2"):
        read_folder(tmp_path)


def test_a_file_over_the_limit_is_neither_read_nor_added_to(findings_file, capsys):
    with findings_file.open("r+b") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match=r"no file over 32\.0 MiB"):
        read_folder(findings_file.parent)
    store(findings_file.parent, [HANG])
    assert findings_file.stat().st_size == MAX_FILE_BYTES + 1
    assert "reached its limit" in capsys.readouterr().err
