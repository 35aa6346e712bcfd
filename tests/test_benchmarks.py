"""The benchmark's statistics, tables and workers. Nothing here depends on how long a step takes."""

import json
import os
import time
from pathlib import Path

import pytest

import syncguard
from benchmarks import __main__ as command
from benchmarks import clock, overhead, run, tables
from benchmarks.estimates import added_share, midpoints
from benchmarks.workers import Deadline, one_at_a_time
from tests.processes import forked_python, in_new_process

GUARD = {"checks": 3, "bugs": [], "has_failed": False, "steps": 80, "watched": 80}
GUARD |= {"has_explained_noise": False}


def result_of(added=0.005, start_s=1.0, step_s=0.02, job="ResNet-50", device="cuda", **guard):
    """Return a result of `overhead` on a machine that gets slower at every turn."""
    turns = {"before": [], "guarded": [], "after": []}
    for turn, role in enumerate([*turns] * 5):
        turns[role].append(10 * step_s * (1 + (turn - 7) / 1000 + added * (role == "guarded")))
    unguarded = 0.3 + 4 * step_s
    figures = {
        "turns": turns,
        "turn_steps": 10,
        "starts": {"before": unguarded, "guarded": 0.3 + 40 * step_s + start_s, "after": unguarded},
        "start_steps": {"guarded": 40, "unguarded": 4},
        "guard": GUARD | {"wall_seconds": 5.0, "seconds_without_waits": 5.1} | guard,
    }
    machine = {"device": device, "hardware": "one GPU", "versions": {"torch": "2.11"}}
    cases = {f"{job}, Trainer": figures}
    return {"machine": machine, "has_every_job": True, "seconds": 1, "cases": cases}


def test_rare_slow_turn_counts_in_full():
    assert added_share([1, 1, 1, 1.4], [1] * 4) == pytest.approx((0.1, 0.1))


def test_steady_drift_cancels():
    assert added_share([2, 5, 8], midpoints([1, 4, 7], [3, 6, 9])) == (0, 0)


def test_tables_give_the_cost_the_noise_and_the_machine():
    text = tables.render(overhead.TABLES, result_of())
    assert "| 20.0 ms | +0.50% (limit 1%): pass | 0.00% | +0.20% | 80 of 80: pass |" in text
    assert "| ResNet-50, Trainer | 1.00 s (limit 1.60 s): pass | 50 | +0.00 s |" in text
    assert text.endswith("Measured on one GPU, with torch 2.11.")


@pytest.mark.parametrize(
    ("changes", "miss"),
    [
        ({}, None),
        ({"added": 0.02}, "+2.00% (limit 1%)"),
        ({"added": 0.011}, "+1.10% (limit 1%, within noise)"),
        ({"added": 0.04, "job": "Tiny MLP", "step_s": 0.002}, None),
        ({"added": 0.06, "job": "Tiny MLP", "step_s": 0.002}, "(limit 5%)"),
        ({"start_s": 1.7}, "1.70 s (limit 1.60 s)"),
        ({"start_s": 1.7, "has_explained_noise": True}, None),
        ({"watched": 79}, "79 of 80"),
        ({"watched": 79, "job": "LSTM"}, None),
        ({"watched": 0, "device": "cpu"}, None),
        ({"checks": 2}, "but 2 of 3 checks ran"),
        ({"bugs": ["stream-race"]}, "but a false alarm"),
        ({"has_failed": True}, "but the guard failed"),
        ({"wall_seconds": 15.0}, "but the guard's clock saw the other turns"),
    ],
)
def test_targets_decide_the_exit_status(changes, miss, capsys):
    Path("raw.json").write_text(json.dumps({"overhead": result_of(**changes)}))
    assert command.main(["--from-json", "raw.json", "--output", "page.md"]) == bool(miss)
    assert (miss or "0") in capsys.readouterr().out.partition("Targets missed")[2]


def test_section_rewrites_only_its_own_table_in_the_manual(monkeypatch):
    page = command.MANUAL.read_text()
    assert all(f"<!-- begin {name} -->" in page for name in run.SECTIONS)
    monkeypatch.setattr(command, "MANUAL", Path("manual.md"))
    for result in (result_of(device="cpu"), result_of() | {"has_every_job": False}, result_of()):
        Path("manual.md").write_text(page)
        Path("raw.json").write_text(json.dumps({"overhead": result}))
        command.main(["--from-json", "raw.json"])
        written = Path("manual.md").read_text()
        assert ("Measured on one GPU" in written) == (result == result_of())
        assert (
            written.split("<!-- begin overhead -->")[0] == page.split("<!-- begin overhead -->")[0]
        )
        assert written.split("<!-- end overhead -->")[1] == page.split("<!-- end overhead -->")[1]


@pytest.mark.parametrize("text", ["{", "[1]", '{"overhead": {}}', '{"other": {}}'])
def test_file_with_no_results_is_refused(text, capsys):
    Path("raw.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        command.main(["--from-json", "raw.json", "--output", "page.md"])
    assert "raw.json does not hold these results" in capsys.readouterr().err
    assert not Path("page.md").exists()


def test_page_with_a_lone_marker_is_refused_before_anything_is_measured(capsys):
    Path("page.md").write_text("<!-- begin checks -->\nMy notes.")
    with pytest.raises(SystemExit, match="2"):
        command.main(["--device", "cpu", "--output", "page.md"])
    assert "needs <!-- begin checks --> and then <!-- end checks -->" in capsys.readouterr().err
    assert Path("page.md").read_text().endswith("My notes.")


def cases_that_end_badly():
    def after_warm_up(action):
        return lambda link: link.pause() and action()

    cases = {
        "raises": lambda link: 1 / 0,
        "dies": after_warm_up(lambda: os._exit(1)),
        "works": after_warm_up(lambda: {"seconds": 1}),
    }
    hangs = {"hangs": lambda link: time.sleep(300)}
    return dict(
        [*one_at_a_time(hangs, Deadline.after(0)), *one_at_a_time(cases, Deadline.after(99))]
    )


def test_case_that_fails_loses_only_its_own_result():
    results = in_new_process(cases_that_end_badly)
    assert results.pop("works") == {"seconds": 1}
    assert "ZeroDivisionError" in results["raises"]["details"]
    failures = {name: figures["failure"] for name, figures in results.items()}
    assert failures == {"raises": "failed", "dies": "died", "hangs": "ran out of time"}
    assert len(tables.misses(overhead.TABLES[:1], result_of() | {"cases": results})) == 3


def readings_around_a_wait():
    """The real clock is advanced by hand, so that the wait is exactly 100 s."""
    now = [1.0]
    clock._real_clock = time.perf_counter = syncguard.perf_counter = lambda: now[0]
    with clock.stopped():
        now[0] += 100
    now[0] += 2
    return time.perf_counter(), syncguard.perf_counter()


def test_guard_does_not_see_a_wait_however_it_imports_its_clock():
    assert in_new_process(readings_around_a_wait) == (3, 3)


def test_small_job_runs_from_end_to_end():
    options = "--device cpu --jobs mlp --rounds 2 --json raw.json --output page.md"
    done = forked_python("-m", "benchmarks", "overhead", *options.split())
    assert "Targets missed" in done.stdout, done.stderr
    page = Path("page.md").read_text()
    assert done.returncode == ("**miss**" in page)
    cases = json.loads(Path("raw.json").read_text())["overhead"]["cases"]
    assert list(cases) == ["Tiny MLP, Trainer", "Tiny MLP, Engine"]
    for figures in cases.values():
        assert [len(turns) for turns in figures["turns"].values()] == [2, 2, 2], figures
        steps = figures["start_steps"]["guarded"] + 2 * figures["turn_steps"]
        assert figures["guard"]["steps"] == steps
    assert ", but " not in page  # the early checks ran, and the guard's clock left the waits out
    assert command.main(["--from-json", "raw.json", "--output", "again.md"]) == done.returncode
    assert Path("again.md").read_text() == page
