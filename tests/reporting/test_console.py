import fcntl
import os
import struct
import termios
from dataclasses import replace

import pytest

from syncguard.report import Coverage, Report
from syncguard.reporting.console import render_finding, render_findings, render_summary
from syncguard.reporting.html import render_page
from syncguard.reporting.text import width_of
from tests.reporting.samples import (
    ALL,
    ASSERT,
    EARLY_READ,
    HANG,
    LATE,
    OVERWRITTEN,
    OWN_SYNC,
    RACE,
    SYNCS,
    checked_report,
)

RACE_TEXT = """\
[syncguard] stream-race at step 12 (train, batch 3, rank 0)
The default stream uses a result before side stream 1 has written it.

  late      distill.py:88 in training_step (aten.addmm), on side stream 1
            target = self.teacher(ids)
  overtook  distill.py:93 in training_step, on the default stream
            loss = kl_div(logits, target)
  reached   loss, head.weight.grad and 3 more
  delay     10 ms, inserted at CUDA launches

  replay                 loss  wrong
  synchronized           2.25  0 of 3
  side stream 1 delayed  9.5   3 of 3

It showed only with a delay. That does not clear earlier steps: a busy GPU has the same effect.

  Fix     Before line 93:
            torch.cuda.current_stream().wait_stream(side)
  Ignore  ignore=["stream-race:distill.py::training_step"]"""


def test_a_race():
    assert render_finding(RACE) == RACE_TEXT


def test_a_race_that_needs_no_delay_says_so():
    assert "also showed with no delay" in render_finding(EARLY_READ)


def test_lines_without_evidence_are_dropped():
    assert render_finding(replace(ASSERT, sites=(), evidence={}, fix="")).splitlines() == [
        "[syncguard] device-assert at step 700 (train, batch 0, rank 0)",
        "Index 50 is out of range for an embedding.",
        "",
        '  Ignore  ignore=["device-assert"]',
    ]


def test_a_crash_and_a_hang_show_all_their_evidence():
    crash = render_finding(replace(ASSERT, evidence={**ASSERT.evidence, "bad_value": 0}))
    for text in ("bad value     0", "0 to 49", "[3, 5]", "a retry", "not uploaded", "no longer"):
        assert text in crash
    hang = render_finding(HANG)
    for text in ("600 s", "GPU      idle", "thread MainThread", "      work.wait()"):
        assert text in hang


def test_rounding_never_makes_two_values_look_equal():
    replays = [{"name": "a", "value": 1.00000001}, {"name": "b", "value": 1.00000002}]
    assert "1.00000002" in render_finding(replace(RACE, evidence={"replays": replays}))


def test_sentences_fit_a_terminal_and_what_is_copied_stays_whole():
    words, call = "Some words of a sentence, " * 6, "self.log(..., sync_dist=True)"
    code = "state = {name: tensor.clone() for name, tensor in model.state_dict().items()}"
    finding = replace(RACE, message=f"{words}end.", fix=f"{words}call {call} there:\n{code}")
    for width in range(60, 100):
        text = render_finding(finding, width)
        assert text.split() == render_finding(finding).split() and call in text and code in text
        assert all(len(line) <= width for line in text.splitlines() if "words" in line)
        assert RACE_TEXT.splitlines()[-1] in text
    assert finding.message in render_finding(finding)


def test_only_a_terminal_has_a_width(tmp_path):
    ours, theirs = os.openpty()
    with open(ours, "w"), open(theirs, "w") as terminal, open(tmp_path / "log", "w") as log:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 90, 0, 0))
        assert (width_of(terminal), width_of(log), width_of(None)) == (90, 0, 0)


def test_many_ranks_are_one_short_line():
    text = render_finding(replace(RACE, evidence={"ranks": list(range(64))}))
    assert "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 56 more)" in text.splitlines()[0]


def test_host_syncs_are_one_table_with_the_users_code_first():
    text = render_findings(SYNCS)
    assert text.count("[syncguard]") == 1
    assert "30 times per train step (46 ms wait) at 3 sites" in text
    order = ["your code", "distill.py:74", "distill.py:90", "reached from distill.py:61", "unpad"]
    assert [text.index(part) for part in order] == sorted(text.index(part) for part in order)
    assert "what removing the sync would save" in text
    assert "safe" not in text


def test_a_sync_that_hides_a_race_names_both_lines():
    hidden = render_findings(SYNCS).partition("The sync at distill.py:90 hides a race")[2]
    assert "distill.py:88" in hidden and "distill.py:93" in hidden


@pytest.mark.parametrize("finding", [RACE, OWN_SYNC], ids=["race", "sync"])
def test_control_characters_are_spelled_out(finding):
    nasty = "\x1b[2J\r\x07\x9b\u202e\ud800 größe"
    site = replace(LATE, file=nasty, function=nasty, source=nasty, role=nasty, lane=nasty)
    keys = {key for sample in ALL for key in sample.evidence} | {nasty}
    evidence = {**dict.fromkeys(keys, nasty), "threads": {nasty: nasty}}
    finding = replace(finding, message=nasty, fix=nasty, sites=(site,), evidence=evidence)
    text = str(checked_report([finding], stood_down=nasty, limits=[nasty]))
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\\x1b[2J" in text and "größe" in text


@pytest.mark.parametrize("value", [None, 3, 10**400, float("nan"), "x", [None, [1]], {"a": {}}])
def test_evidence_of_an_unexpected_type_still_renders(value):
    keys = {key for sample in ALL for key in sample.evidence} | {"ranks", "from_a_later_release"}
    findings = [replace(finding, evidence=dict.fromkeys(keys, value)) for finding in ALL]
    report = checked_report(findings)
    assert RACE.message in str(report)
    assert RACE.message in render_page(report)


@pytest.mark.parametrize("finding", [RACE, HANG, OWN_SYNC], ids=lambda finding: finding.kind)
def test_numbers_that_were_stored_as_text_are_read_or_else_shown(finding):
    evidence = {**finding.evidence, "ranks": [0, 3]}
    numbers = {key: value for key, value in evidence.items() if type(value) in (int, float)}
    retyped = evidence | {key: str(value) for key, value in numbers.items()} | {"ranks": ["0", "3"]}
    garbled = evidence | dict.fromkeys(numbers, "1,5")
    right, read, shown = (
        render_finding(replace(finding, evidence=each)) for each in (evidence, retyped, garbled)
    )
    assert read == right and "1,5" in shown


def test_an_overwritten_batch_speaks_of_no_replay():
    text = render_finding(OVERWRITTEN)
    assert "looked at  changed" in text and "replay" not in text


def test_the_summary_of_a_clean_run():
    report = checked_report(
        compared_values=40,
        noisy_values=2,
        noise=3e-3,
        not_compared=["timer"],
        limits=["launches inside CUDA graphs"],
        check_seconds=1.5,
        wall_seconds=300.0,
    )
    report.skipped["not enough free GPU memory"] = 2
    assert render_summary(report).splitlines() == [
        "[syncguard] no ordering bugs found in 4 checks",
        "  checked       4 of 100 steps, watching CUDA launches",
        "  sensitivity   40 values compared; 2 vary between synchronized replays by up to 3.0e-03 "
        "(relative), which can hide a smaller error",
        "  not compared  timer (different in each replay)",
        "  skipped       2 checks: not enough free GPU memory",
        "  not checked   launches inside CUDA graphs",
        "  cost          1.5 s of 5.0 min (0.5%)",
    ]


@pytest.mark.parametrize("reason", ["the step ran on the CPU", "CUDA_LAUNCH_BLOCKING=1 is set"])
def test_a_run_without_cuda_work_is_not_called_clean(reason):
    report = Report(checks=3, _coverage=Coverage(no_cuda_reason=reason, compared_values=9))
    text = render_summary(report)
    assert text.startswith(f"[syncguard] NO CUDA WORK WAS CHECKED: {reason}.")
    assert "found" not in text and "sensitivity" not in text
    report.findings.append(HANG)
    assert "NO CUDA WORK WAS CHECKED" in render_summary(report)


def test_a_run_without_checks_gives_the_reasons():
    text = render_summary(Report(skipped={"the step reaches an iterator": 3}))
    assert text.startswith("[syncguard] NOTHING WAS CHECKED")
    assert "3 checks: the step reaches an iterator" in text


def test_a_guard_that_stood_down_says_so_in_the_first_line():
    first, *rest = render_summary(checked_report(stood_down="KeyError: 'x'")).splitlines()
    assert "CHECKING STOPPED EARLY" in first
    assert "  disabled  KeyError: 'x'" in rest
