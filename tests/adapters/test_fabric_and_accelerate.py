"""Their loops are plain ones, which a `Guard` wraps."""

import os
from pathlib import Path

import pytest
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger

import syncguard
from syncguard.reporting.files import read_folder
from tests.cases import bert
from tests.harness import DEVICES, bugs, digest, generator_states
from tests.processes import in_new_process, python
from tests.reporting.readback import TensorBoardLog, csv_rows
from tests.variants import each_device_of

BATCHES, EVERY = bert.SIZE // bert.ROWS, 4
CHECKS = BATCHES // EVERY


def trained(host, device, folder, is_guarded, switch=""):
    os.mkdir(folder)
    os.chdir(folder)
    os.environ["SYNCGUARD"] = switch
    guard = syncguard.Guard(every_n_steps=EVERY) if is_guarded else None
    loggers = "tensorboard"
    if host is bert.under_fabric:
        loggers = [TensorBoardLogger("out", "run", ""), CSVLogger("csv")]
    model = host(guard, device, bert.Sentences(), loggers)
    return digest((model.state_dict(), generator_states())), guard and guard.report


def assert_same_logs(host):
    guarded, plain = TensorBoardLog("guarded/out/run"), TensorBoardLog("plain/out/run")
    assert guarded.users_scalars() == plain.scalars and len(plain.scalars["loss"]) == BATCHES
    if host is bert.under_fabric:
        assert csv_rows("guarded/csv") == csv_rows("plain/csv")
    return guarded


@each_device_of("host", [bert.under_accelerate, bert.under_fabric], [bert.under_fabric])
def test_steps_are_checked_logged_and_unchanged(host, device):
    guarded, report = in_new_process(trained, host, device, "guarded", True)
    assert guarded == in_new_process(trained, host, device, "plain", False)[0]
    assert (report.checks, report.skipped) == (CHECKS, {}) and not bugs(report), report
    board = assert_same_logs(host)
    assert board.scalars["syncguard/checks"][-1][1] == CHECKS and board.texts["syncguard/summary"]
    if host is bert.under_fabric:
        assert csv_rows("guarded/csv", "syncguard.csv")[-1]["syncguard/checks"] == str(CHECKS)


def test_unknown_logger_is_refused():
    with pytest.raises(TypeError, match=r"logger must be a Lightning or Fabric logger.*Got str"):
        syncguard.Guard().wrap(abs, logger="logs")


@pytest.mark.parametrize("device", DEVICES)
def test_switch_watches_a_fabric_run(device):
    code = f"""
        from tests.adapters.test_fabric_and_accelerate import bert, trained
        print(trained(bert.under_fabric, {device!r}, "guarded", False, "on")[0])
    """
    done = python(code)
    assert (
        done.stdout.split()[-1]
        == in_new_process(trained, bert.under_fabric, device, "plain", False)[0]
    )
    report = read_folder("guarded/syncguard_logs")
    assert report._coverage.iterations == {"loop": BATCHES} and not bugs(report), done.stderr
    assert report.cuda_checked == (device == "cuda") and "[syncguard]" in done.stderr
    assert "syncguard/checks" in assert_same_logs(bert.under_fabric).scalars


def test_switch_yields_to_a_guard_of_the_users():
    _, report = in_new_process(trained, bert.under_fabric, "cpu", "guarded", True, "on")
    assert report.checks == CHECKS and len(list(Path("guarded").rglob("summary-*"))) == 1
