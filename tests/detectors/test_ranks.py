"""Real ranks that fall out of step, with default options and, but for one test, faster clocks."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import syncguard
from syncguard.cli import main
from syncguard.distributed.timeouts import timeouts
from syncguard.reporting.console import render_finding
from syncguard.reporting.files import read_folder
from tests.cases import out_of_step
from tests.cases.out_of_step import HONEST, MISMATCHES, ODD
from tests.expectations import HAS_FLIGHT_RECORDER, needs_flight_recorder
from tests.harness import GUARDS, bugs
from tests.ranks import on_ranks
from tests.variants import crossed, each_case, full

FOLDER = Path("syncguard_logs")
SPEED = 4
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def until_reported(program, device, positions, options):
    """Every rank exits once a finding and so many positions are on file, or after 30 s.

    Each rank reports a hang in its own time. Rank 0's counts, since it has all ranks' positions.
    """

    def is_reported():
        texts = {each.stem: each.read_text() for each in FOLDER.glob("findings-*")}
        has_hang = '"hang"' in texts.get("findings-rank0", "")
        is_found = has_hang or any('"rank-mismatch"' in each for each in texts.values())
        return is_found and len([*FOLDER.glob("position-*.json")]) >= positions

    def watch():
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and not is_reported():
            time.sleep(0.05)
        time.sleep(2 * timeouts.tick)
        os._exit(0)

    (watcher := threading.Thread(target=watch, name="syncguard")).start()
    try:
        program(lambda name: GUARDS[name](dirpath=FOLDER, **options), False, device)
    finally:
        watcher.join()


def findings_of(program, size, device="cpu", speed=SPEED, positions=0, **options):
    backend, arguments = BACKENDS[device], (program, device, positions, options)
    with pytest.raises(AssertionError, match="EOFError"):
        on_ranks(size, until_reported, *arguments, backend=backend, speed=speed)
    return bugs(read_folder(FOLDER))


def assert_named(program, size, device, speed=SPEED):
    (finding,), (phrases, is_silent) = (
        findings_of(program, size, device, speed),
        MISMATCHES[program],
    )
    text = render_finding(finding)
    assert finding.kind == "rank-mismatch" and finding.evidence["odd_ranks"] == [ODD], text
    assert all(phrase in text for phrase in phrases), text
    assert (main(["report", str(FOLDER)]) == 1) != is_silent
    assert main(["report", str(FOLDER), "--fail-on", "rank-mismatch"]) == 1
    return text


@needs_flight_recorder
@crossed(kind=MISMATCHES, size=[2, 3])
def test_odd_rank_is_named(kind, size):
    assert_named(kind, size, "cpu")


@needs_flight_recorder
def test_odd_rank_is_named_at_true_speed_before_gloo_aborts():
    assert_named(out_of_step.one_rank_reduces, 2, "cpu", speed=1)


@pytest.mark.gpu
@pytest.mark.nccl
@each_case([out_of_step.engine_with_one_batch_more, out_of_step.keys_in_another_order])
def test_odd_rank_is_named_on_nccl(kind):
    assert_named(kind, 2, "cuda")


@needs_flight_recorder
def test_eight_ranks_give_one_finding():
    assert "ranks 0, 2-7" in assert_named(out_of_step.engine_with_one_batch_more, 8, "cpu")
    assert sum(len(each.read_text().splitlines()) for each in FOLDER.glob("findings-*")) == 1


@needs_flight_recorder
def test_report_compares_the_positions_that_a_job_left(capsys):
    findings_of(out_of_step.one_rank_evaluates, 2, positions=2)
    for path in (*FOLDER.glob("findings-*"), *FOLDER.glob("summary-rank0*")):
        path.unlink()
    assert main(["report", str(FOLDER), "--html", "page.html"]) == 1
    assert "rank 1 evaluates alone" in capsys.readouterr().out
    assert Path("page.html").read_text().count('class="sg-parted') == 2


def guarded(programs, arguments):
    guards = []
    for program in programs:
        program(lambda name: guards.append(GUARDS[name]()) or guards[-1], *arguments)
    return [each.report for each in guards]


def assert_all_silent(programs, size, *arguments):
    backend = BACKENDS[arguments[-1]]
    for reports in on_ranks(size, guarded, programs, arguments, backend=backend, speed=SPEED):
        assert all(r.checks and not bugs(r) and not r._coverage.stood_down for r in reports), (
            reports
        )
    positions = [json.loads(each.read_text()) for each in FOLDER.glob("position-*.json")]
    assert len(positions) == size
    assert {bool(each["calls"]) for each in positions} == {HAS_FLIGHT_RECORDER}
    assert main(["report", str(FOLDER), "--fail-on", "rank-mismatch"]) != 1


@pytest.mark.parametrize("size", [2, full(3)])
def test_twins_are_silent(size):
    assert_all_silent(list(MISMATCHES), size, True, "cpu")


@each_case(HONEST)
def test_honest_job_gives_no_alarm(kind):
    assert_all_silent([kind], 3, "cpu")


@pytest.mark.gpu
@pytest.mark.nccl
@each_case(HONEST, quick=[out_of_step.stages_and_branches, out_of_step.joins])
def test_honest_job_gives_no_alarm_on_nccl(kind):
    assert_all_silent([kind], 2, "cuda")


def cut_off_by_a_rank_that_dies():
    trainer, _ = out_of_step.trainer_for(GUARDS["ignite"](dirpath=FOLDER), "cpu")

    @trainer.on(out_of_step.Events.EPOCH_COMPLETED)
    def meet():
        os._exit(1) if out_of_step.is_odd() else dist.barrier()

    trainer.run(out_of_step.batches())


@needs_flight_recorder
def test_rank_that_dies_is_no_mismatch_and_the_others_file_says_that_it_was_cut_off():
    with pytest.raises(AssertionError, match="EOFError"):
        on_ranks(2, cut_off_by_a_rank_that_dies, speed=SPEED)
    assert not bugs(read_folder(FOLDER))
    assert json.loads((FOLDER / "position-rank0.json").read_text())["state"] == "cut off"


def stuck_in_a_handler(guard_for, fixed, device):
    trainer, _ = out_of_step.trainer_for(guard_for("ignite"), device)
    trainer.on(out_of_step.Events.EPOCH_COMPLETED)(lambda: time.sleep(99 * out_of_step.is_odd()))
    trainer.run(out_of_step.batches(), max_epochs=2)


@needs_flight_recorder
def test_rank_that_is_only_stuck_is_a_hang_with_every_ranks_position():
    findings = findings_of(stuck_in_a_handler, 3, hang_timeout_s=3)
    assert {each.kind for each in findings} == {"hang"}
    lanes = next(each.evidence["lanes"] for each in findings if "lanes" in each.evidence)
    assert [(each["ranks"], each["doing"]) for each in lanes] == [
        ("ranks 0, 2", "all_reduce of gradients"),
        ("rank 1", "in no collective"),
    ]


@pytest.mark.full
def test_hang_starts_no_comparison_of_ranks_that_is_disabled():
    findings = findings_of(stuck_in_a_handler, 2, hang_timeout_s=1, disable=["ranks"])
    assert {each.kind for each in findings} == {"hang"} and not list(FOLDER.glob("position-*"))


def checks_after_a_slow_step():
    def step(index):
        out_of_step.pause(index == 1 and out_of_step.is_odd() and not syncguard.is_replaying())
        dist.barrier()

    out_of_step.loop(guard := syncguard.Guard(every_n_steps=1), step, 6)
    return guard.report.checks


def test_rank_that_has_caught_up_is_checked_again():
    assert on_ranks(2, checks_after_a_slow_step, speed=SPEED) == [6, 6]


def collectives_added():
    with syncguard.Guard(every_n_steps=1000) as guard:
        step, before = guard.wrap(abs), dist.group.WORLD._get_sequence_number_for_group()
        for index in range(50):
            step(index)
    return dist.group.WORLD._get_sequence_number_for_group() - before


def test_unchecked_step_gains_no_collective():
    assert on_ranks(2, collectives_added) == [0, 0]


def without_the_recorder():
    with syncguard.Guard() as guard:
        guard.wrap(dist.all_reduce)(torch.ones(1))
    return guard.report._coverage.limits


def test_summary_says_when_the_flight_recorder_is_off(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    for limits in on_ranks(2, without_the_recorder):
        assert any("Flight Recorder is off" in each for each in limits), limits
