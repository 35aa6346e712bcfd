import io
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from torch.utils.tensorboard import SummaryWriter

from syncguard.report import Report
from syncguard.reporting.files import read_folder
from syncguard.reporting.reporter import Reporter
from tests.reporting.samples import HANG, LATE, OVERTOOK, RACE, SYNCS, checked_report


def opened(dirpath, loggers=(), rank=0):
    reporter = Reporter(checked_report(), ())
    reporter.open(dirpath, loggers, rank)
    return reporter


def test_a_finding_is_reported_once_and_its_repeats_are_counted(tmp_path, capsys):
    reporter = opened(tmp_path)
    moved = replace(RACE, sites=(LATE, replace(OVERTOOK, line=94)))
    assert reporter.publish([RACE, RACE], 1) == [RACE]
    assert reporter.publish([replace(RACE, step=99, message="again"), moved], 2) == [moved]
    assert reporter.report.findings == read_folder(tmp_path).findings == [RACE, moved]
    assert reporter.report._coverage.repeats == 2
    assert capsys.readouterr().err.count("[syncguard] stream-race at") == 2


def test_one_call_is_one_write_on_a_fresh_line(monkeypatch):
    writes = []

    class Stream(io.StringIO):
        def write(self, text):
            writes.append(text)

    monkeypatch.setattr(sys, "stderr", Stream())
    opened(None).publish([RACE, *SYNCS], 0)
    (text,) = writes
    assert text.startswith("\n[syncguard] stream-race")
    assert text.count("[syncguard] host-sync") == 1


def test_a_console_that_is_ascii_or_closed_loses_nothing(tmp_path, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stderr", stream)
    reporter = opened(tmp_path)
    reporter.publish([replace(RACE, message="größe")], 0)
    assert b"gr\\xf6\\xdfe" in stream.buffer.getvalue()
    stream.close()
    reporter.publish([HANG], 0)
    assert len(read_folder(tmp_path).findings) == 2


def test_no_folder_means_no_files(tmp_path):
    reporter = opened(None)
    reporter.publish([RACE], 0)
    reporter.close(0)
    assert list(tmp_path.iterdir()) == []


def test_quiet_and_other_ranks_print_nothing_but_store_everything(tmp_path, capsys):
    reporter = opened(tmp_path, rank=3)
    reporter.publish([replace(RACE, rank=3)], 0, quiet=True)
    reporter.close(0)
    assert capsys.readouterr().err == ""
    assert json.loads((tmp_path / "findings-rank3.jsonl").read_text())["rank"] == 3


def test_forwarded_findings_reach_only_the_report(tmp_path, capsys):
    reporter = opened(tmp_path)
    reporter.forward([replace(RACE, rank=2), replace(RACE, rank=5)], 0)
    (finding,) = reporter.report.findings
    assert finding.evidence["ranks"] == [2, 5]
    assert capsys.readouterr().err == ""
    assert read_folder(tmp_path).findings == []


def test_a_killed_job_still_says_how_much_was_checked(tmp_path):
    reporter = opened(tmp_path)
    reporter.report.checks = 17
    reporter.log_progress(0)
    assert read_folder(tmp_path).checks == 17
    assert len(list(tmp_path.iterdir())) == 1


def test_a_second_run_of_one_guard_is_not_counted_twice(tmp_path):
    reporter = opened(tmp_path)
    reporter.publish([RACE], 0)
    reporter.close(0)
    reporter.open(tmp_path)
    reporter.report.checks += 1
    reporter.publish([RACE], 0)
    reporter.close(0)
    assert read_folder(tmp_path).checks == 5
    assert len((tmp_path / "findings-rank0.jsonl").read_text().splitlines()) == 1


def test_a_repeat_in_a_new_folder_is_stored_there(tmp_path):
    reporter = opened(tmp_path / "first")
    reporter.publish([RACE], 0)
    reporter.open(tmp_path / "second")
    assert reporter.publish([RACE], 0) == []
    assert read_folder(tmp_path / "second").findings == [RACE]


def test_an_unwritable_folder_warns_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    reporter = opened(tmp_path / "file" / "logs")
    assert reporter.publish([RACE, HANG], 0) == [RACE, HANG]
    reporter.close(0)
    err = capsys.readouterr().err
    assert err.count("could not write its files") == 1
    assert RACE.message in err and "2 bugs found" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_finding_lost_to_a_full_disk_does_not_leave_a_clean_folder(tmp_path, capsys):
    (tmp_path / "findings-rank0.jsonl").symlink_to("/dev/full")
    opened(tmp_path).publish([RACE], 0)
    err = capsys.readouterr().err
    assert "No space left" in err and RACE.message in err
    assert [finding.kind for finding in read_folder(tmp_path).findings] == ["stream-race"]


def test_threads_that_publish_together_report_each_finding_once(tmp_path):
    reporter = opened(tmp_path)
    findings = [replace(RACE, sites=(replace(LATE, line=line),)) for line in range(20)]
    with ThreadPoolExecutor(4) as pool:
        new = list(pool.map(lambda f: reporter.publish([f], 0, quiet=True), findings * 4))
    assert sum(map(len, new)) == 20
    assert len((tmp_path / "findings-rank0.jsonl").read_text().splitlines()) == 20


def test_a_thread_stuck_in_a_logger_does_not_hold_up_a_hang(tmp_path, monkeypatch, capsys):
    stuck, release = threading.Event(), threading.Event()

    class StuckWriter(SummaryWriter):
        def add_scalar(self, *args):
            stuck.set()
            release.wait()

    monkeypatch.setattr("syncguard.reporting.reporter._LOGGER_WAIT_SECONDS", 0.01)
    with StuckWriter(tmp_path / "tb") as writer, ThreadPoolExecutor(1) as pool:
        reporter = opened(tmp_path, [writer])
        pool.submit(reporter.log_progress, 0)
        stuck.wait()
        try:
            assert reporter.publish([HANG], 0) == [HANG]
        finally:
            release.set()
    assert HANG.message in capsys.readouterr().err
    assert read_folder(tmp_path).findings == [HANG]


def test_a_restored_reporter_carries_on_from_the_saved_one(tmp_path):
    with SummaryWriter(tmp_path / "tb") as writer:
        reporter = opened(tmp_path, [writer])
        reporter.publish([RACE], 0)
        twin = Reporter(Report())
        twin.restore(json.loads(json.dumps(reporter.save())))
    assert (twin.run_id, twin.report) == (reporter.run_id, reporter.report)
    assert twin.publish([RACE, HANG], 0) == [HANG]
