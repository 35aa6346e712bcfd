import html
import importlib
import logging
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

from syncguard.reporting.console import render_finding
from syncguard.reporting.files import read_folder
from syncguard.reporting.loggers import is_supported_logger
from syncguard.reporting.reporter import Reporter
from tests.harness import ignite_handlers
from tests.reporting.readback import TensorBoardLog, WandbLog, finish_wandb
from tests.reporting.samples import HANG, LATE, OWN_SYNC, RACE, checked_report

LIGHTNING = ["lightning.pytorch", "pytorch_lightning"]


def tensorboard_logger(host, folder):
    """A logger, and how to close it."""
    if host in LIGHTNING:
        logger = importlib.import_module(f"{host}.loggers").TensorBoardLogger(folder, "", "")
        return logger, lambda: logger.finalize("success")
    logger = (ignite_handlers.TensorboardLogger if host == "ignite" else SummaryWriter)(str(folder))
    return logger, logger.close


def wandb_logger(wandb, host, folder):
    """A logger, and how its host logs the user's values."""
    folder.mkdir()
    if host in LIGHTNING:
        logger = importlib.import_module(f"{host}.loggers").WandbLogger(save_dir=folder)
        return logger, logger.log_metrics
    logger = (ignite_handlers.WandBLogger if host == "ignite" else wandb.init)(dir=folder)
    return logger, logger.log


def report_to(loggers, between_steps=lambda step: None, dirpath=None, rank=0):
    """Five steps: a bug, its repeat, and two more findings with no row of the user's between."""
    reporter = Reporter(checked_report(checks=0), ())
    reporter.open(dirpath, loggers, rank)
    findings = {2: [RACE], 3: [RACE], 4: [OWN_SYNC, replace(HANG, rank=1)]}
    for step in range(1, 6):
        reporter.report.checks += 1
        for finding in findings.get(step, []):
            (reporter.forward if finding.rank else reporter.publish)([finding], step)
        reporter.log_progress(step)
        between_steps(step)
    reporter.close(5)


@pytest.mark.parametrize("host", [*LIGHTNING, "ignite", "bare"])
def test_tensorboard(host, tmp_path):
    logger, close = tensorboard_logger(host, tmp_path)
    assert is_supported_logger(logger)
    report_to([logger, logger])
    log = TensorBoardLog(tmp_path)
    close()
    assert log.scalars["syncguard/findings"] == list(enumerate([0, 1, 1, 1, 2, 2], 1))
    assert log.scalars["syncguard/checks"] == list(enumerate([1, 2, 3, 4, 4, 5], 1))
    assert log.scalars["syncguard/host_syncs"][-1] == (6, 1)
    ((step, text),) = log.texts["syncguard/stream-race"]
    assert step == 2 and RACE.message in text
    assert HANG.message in log.texts["syncguard/hang"][0][1]
    assert "2 bugs found" in log.texts["syncguard/summary"][0][1]


def test_source_stays_text_in_tensorboards_markdown(tmp_path):
    source = "a = __init__ * b * c | d  # <img src=x> [x](y) `z` &amp;"
    message = "```\n# heading\n\n<script>x</script>\n\n| a | b |\n|---|---|\n[r]: y"
    finding = replace(RACE, message=message, sites=(replace(LATE, source=source),))
    with SummaryWriter(tmp_path) as writer:
        reporter = Reporter(checked_report(), ())
        reporter.open(None, [writer])
        reporter.publish([finding], 0)
    ((_, text),) = TensorBoardLog(tmp_path).texts["syncguard/stream-race"]
    shown = re.fullmatch(r"<pre><code>([^<]*)</code></pre>", markdown_to_safe_html(text))
    assert html.unescape(shown[1]).strip() == render_finding(finding)


@pytest.mark.parametrize("host", [*LIGHTNING, "ignite", "bare"])
def test_wandb(host, offline_wandb, tmp_path):
    logs = {}
    for name in ("plain", "guarded"):
        logger, log = wandb_logger(offline_wandb, host, tmp_path / name)
        assert is_supported_logger(logger)
        loggers = [logger] if name == "guarded" else []
        report_to(loggers, lambda step, log=log: log({"loss": 1 / step}, step=step))
        finish_wandb()
        logs[name] = WandbLog(tmp_path / name)
    guarded = logs["guarded"]
    assert len(guarded.users_rows()) == 5
    assert guarded.users_rows() == logs["plain"].users_rows()
    assert guarded.series("syncguard/findings")[0] == 0
    assert [row["kind"] for row in guarded.last_table()] == ["stream-race", "host-sync", "hang"]
    assert guarded.last_table()[0]["details"] == render_finding(RACE)
    assert [alert.title for alert in guarded.alerts] == [
        "SyncGuard bug 1: stream-race at step 12",
        "SyncGuard bug 2: hang at step 0",
    ]
    assert guarded.summary["syncguard/status"] == "findings"
    assert guarded.summary["syncguard/kinds"] == "hang,stream-race"


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_logging_draws_no_random_numbers(offline_wandb, tmp_path, capsys):
    with offline_wandb.init(dir=tmp_path) as run, SummaryWriter(tmp_path) as writer:
        before = generator_states()
        report_to([run, writer], dirpath=tmp_path)
        assert generator_states() == before
    assert "could not" not in capsys.readouterr().err


def test_a_failing_logger_warns_once_and_the_others_carry_on(offline_wandb, tmp_path, capsys):
    finished = offline_wandb.init(dir=tmp_path)
    finished.finish()
    with SummaryWriter(tmp_path / "tb") as writer:
        report_to([finished, writer], dirpath=tmp_path)
    assert capsys.readouterr().err.count("could not log to W&B") == 1
    assert read_folder(tmp_path).findings == [RACE, OWN_SYNC]
    assert "syncguard/stream-race" in TensorBoardLog(tmp_path / "tb").texts


def test_only_rank_0_logs(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        report_to([writer], rank=1)
    assert TensorBoardLog(tmp_path).scalars == {}


def test_other_loggers_are_passed_over(tmp_path, capsys):
    others = [logging.getLogger(), "logs", None, SummaryWriter]
    assert not any(map(is_supported_logger, others))
    report_to(others)
    assert list(tmp_path.iterdir()) == []
    assert "could not" not in capsys.readouterr().err
