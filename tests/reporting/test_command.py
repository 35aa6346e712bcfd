import argparse
import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from syncguard.cli import report as command
from syncguard.detectors.crashes import postmortem, ring_buffer, shared_memory
from syncguard.report import Report
from syncguard.reporting.files import from_record
from tests.reporting.samples import HANG, OWN_SYNC, RACE, checked_report, store


def run(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(list(map(str, arguments))))


@pytest.mark.parametrize(
    ("findings", "cuda", "options", "code"),
    [
        ([], True, [], 0),
        ([RACE], True, [], 1),
        ([RACE], False, [], 1),
        ([], False, [], 3),
        ([OWN_SYNC], True, [], 0),
        ([OWN_SYNC], True, ["--fail-on", "host-sync"], 1),
        ([RACE], True, ["--fail-on", "hang"], 0),
        ([RACE], False, ["--fail-on", "hang"], 3),
        ([RACE], True, ["--fail-on", "hang, stream-race,"], 1),
        ([RACE], True, ["--fail-on", "stream-race", "--fail-on", "hang"], 1),
    ],
)
def test_exit_codes(tmp_path, findings, cuda, options, code):
    store(tmp_path, findings, checked_report() if cuda else Report(checks=2))
    assert run(tmp_path, *options) == code


def test_run_whose_checking_stopped_early_does_not_pass(tmp_path):
    report = checked_report()
    report._coverage.stood_down = "ZeroDivisionError: division by zero"
    store(tmp_path, [], report)
    assert run(tmp_path) == 3


def test_loggers_folder_leads_to_the_guards():
    store(Path("version_0/syncguard"), [RACE])
    assert run("version_0") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing does not exist"),
        (["logs/syncguard/findings-rank0.jsonl"], "is a file. Give its folder"),
        (["."], "Try logs/syncguard"),
        (["logs/syncguard", "--fail-on", "stream_race"], "Did you mean 'stream-race'"),
        (["logs/syncguard", "--fail-on", ""], "--fail-on is empty"),
        (["logs/syncguard", "--html", "logs/syncguard/findings-rank0.jsonl"], "not an .html"),
        (["logs/syncguard", "--html", "logs/syncguard/findings-rank0.jsonl/a.html"], "cannot"),
        (["newer"], "Upgrade syncguard"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(arguments, cause, capsys):
    store(Path("logs/syncguard"), [RACE])
    Path("newer").mkdir()
    Path("newer/findings-rank0.jsonl").write_text('{"format": 2}\n')
    assert run(*arguments) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    assert cause in err


def test_ranks_are_merged(tmp_path, capsys):
    for rank in range(3):
        store(tmp_path, [RACE], rank=rank)
    run(tmp_path)
    out = capsys.readouterr().out
    assert out.count(RACE.message) == 1
    assert "ranks 0, 1, 2" in out and "4 checks per rank on 3 ranks" in out


def test_json_is_all_that_stdout_holds(tmp_path, capsys):
    store(tmp_path, [RACE, HANG])
    with (tmp_path / "findings-rank0.jsonl").open("a") as file:
        file.write('{"format": 1, "ki')
    assert run(tmp_path, "--json", "--html", "out/report.html") == 1
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert [from_record(record) for record in document["findings"]] == [RACE, HANG]
    assert [document[key] for key in ("format", "exit_code", "checks")] == [1, 1, 4]
    assert "line 3 is cut off" in err
    assert RACE.message in Path("out/report.html").read_text()


def leave_remains(dirpath, largest_index):
    """The files of a process that was killed after looking up `largest_index` among 50 rows."""
    memory = bytearray(ring_buffer.SIZE)
    crumbs = ring_buffer.Ring(memory, new=True)
    crumbs.start_step(1, "train", 7, 7)
    site = {"operator": "embedding", "noun": "index", "dtype": "int64", "source": "embed(ids)"}
    start = crumbs.add_site(
        {**site, "exempt": None, "stack": [["/project/train.py", 61, "forward"]]}
    )
    cells = ring_buffer.EXTREMES_AT[0] + ring_buffer.CRUMB_BYTES * crumbs.add_crumb(1, start, 0, 49)
    struct.pack_into("<qq", memory, cells, 0, largest_index)
    ring_file = dirpath / f"{shared_memory.PREFIX}test"
    ring_file.write_bytes(memory)
    word = postmortem.Signpost(dirpath, 0, str(ring_file), None).path
    ended = int(subprocess.check_output([sys.executable, "-c", "import os; print(os.getpid())"]))
    word.write_text(json.dumps({**json.loads(word.read_text()), "pid": ended}))


def test_witness_tells_of_the_fault_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shared_memory, "SHARED_FOLDER", str(tmp_path))
    leave_remains(tmp_path, 50)
    postmortem.report_death(next(tmp_path.glob("running-*")))
    assert "Index 50 is out of range" in capsys.readouterr().err
    assert run(tmp_path) == 1 and not list(tmp_path.glob(f"{shared_memory.PREFIX}*"))


@pytest.mark.parametrize(
    ("largest_index", "hours", "is_running", "stays"),
    [(49, 0, 0, 1), (49, 2, 0, 0), (49, 2, 1, 1), (50, 2, 0, 1), (50, 200, 0, 0)],
)
def test_rings_of_killed_jobs_are_freed_in_time(tmp_path, largest_index, hours, is_running, stays):
    leave_remains(tmp_path, largest_index)
    (ring,) = tmp_path.glob(f"{shared_memory.PREFIX}*")
    os.utime(ring, (0, ring.stat().st_mtime - 3600 * hours))
    with ring.open("rb") as file:
        if is_running:
            shared_memory._lock(file)
        shared_memory.sweep(str(tmp_path))
    assert ring.exists() == stays


@pytest.mark.parametrize(
    ("largest_index", "code", "text"),
    [(50, 1, "[syncguard] device-assert at step 7"), (49, 0, "warning: Rank 0 was killed")],
)
def test_a_killed_process_is_reported(tmp_path, monkeypatch, capsys, largest_index, code, text):
    monkeypatch.setattr(shared_memory, "SHARED_FOLDER", str(tmp_path))
    store(tmp_path)
    leave_remains(tmp_path, largest_index)
    assert run(tmp_path) == code
    assert text in "".join(capsys.readouterr())


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_no_pickle_in_the_folder_is_loaded(tmp_path):
    store(tmp_path, [RACE])
    for name in ("batch.pt", "step.pkl", "summary-rank1-x.json"):
        (tmp_path / name).write_bytes(pickle.dumps(LeavesAMark(), protocol=0))
    assert run(tmp_path) == 1
    assert not Path("unpickled").exists()


def test_unreadable_remains_are_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "SHARED_FOLDER", str(tmp_path))
    leave_remains(tmp_path, 50)
    (tmp_path / f"{shared_memory.PREFIX}test").write_bytes(b"cut short")
    (killed,) = postmortem.examine(tmp_path)
    assert "cannot be read" in killed.note and not killed.files


def test_watched_iterations_count_as_checked_and_runs_add_up(tmp_path, capsys):
    for loop in ("train", "train", "validate"):
        counts = {"iterations": {loop: 100}, "watched": {loop: 40}, "suspects": 1}
        store(tmp_path, report=checked_report(checks=0, **counts))
    assert run(tmp_path) == 0
    out = capsys.readouterr().out
    assert "no ordering bugs found in 0 checks and 120 watched iterations" in out
    assert "train: 200 iterations, 80 watched, 0 replayed" in out and "3 pairs of unordered" in out
