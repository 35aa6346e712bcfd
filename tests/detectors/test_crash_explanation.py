"""What the host makes of a failed step. On the CPU a bad label raises at once, as in the retry."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import syncguard
from syncguard.base import stacks
from syncguard.detectors.crashes import ring_buffer
from syncguard.detectors.crashes.detector import CrashDetector
from syncguard.detectors.crashes.explanation import Explanation
from syncguard.retry import launcher
from tests.cases import bad_values
from tests.retries import forked_retries  # noqa: F401

BAD_BATCH, BAD_ROW = divmod(bad_values.BAD, bad_values.ROWS)
MESSAGE = "Label 10 is out of range for nll_loss (valid: 0 to 9)."
TITLE = f"[syncguard] device-assert at step {BAD_BATCH} (train, batch {BAD_BATCH}, rank 0)"


def ring_of(run, error, has_crumb):
    """The layout that is left when all steps but the latest have finished."""
    memory, serial = bytearray(ring_buffer.SIZE), run.recent.serial
    ring = ring_buffer.Ring(memory, new=True)
    ring.start_step(serial, "train", run.step.number, run.step.batch_index)
    np.frombuffer(memory, np.int64, 1, ring_buffer.FINISHED_AT)[:] = serial - 1
    if has_crumb:
        site = {"operator": "nll_loss", "noun": "label", "dtype": "int64", "exempt": -100}
        site |= {"stack": stacks.to_rows(stacks.of_error(error)), "source": ""}
        slot = ring.add_crumb(serial, ring.add_site(site), 0, 9)
        start = ring_buffer.EXTREMES_AT[0] + slot * ring_buffer.CRUMB_BYTES
        np.frombuffer(memory, np.int64, 2, start)[:] = 0, 10
    return ring


@pytest.fixture
def explained(monkeypatch, capsys):
    """Gives the finding, and what had been printed by the time that its retry was started."""
    start, printed = launcher.start_keeper, []

    def start_keeper(*args):
        printed.append(capsys.readouterr().err)
        return start(*args)

    def explain(has_crumb, **options):
        guard, model, findings = syncguard.Guard(**options), bad_values.Classifier(), []
        optimizer = model.configure_optimizers()

        def step(batch):
            model(batch).backward()
            optimizer.step()

        def on_error(detector, error):
            run = detector._run
            ring = ring_of(run, error, has_crumb)
            as_cuda_says_it = RuntimeError("CUDA error: device-side assert triggered")
            explanation = Explanation(run, run.recent.history, ring, None, as_cuda_says_it)
            findings.append(explanation.finding(None, "breadcrumbs: all in range"))

        monkeypatch.setattr(launcher, "start_keeper", start_keeper)
        monkeypatch.setattr(CrashDetector, "on_error", on_error)  # its own needs a failed GPU
        loader = DataLoader(bad_values.Images(bad_values.mislabelled), bad_values.ROWS)
        with pytest.raises(IndexError), guard:
            list(map(guard.wrap(step), loader))
        assert not guard.report.findings  # what is printed ahead is not a second finding
        return findings[0], printed[0] if printed else capsys.readouterr().err

    return explain


def test_breadcrumbs_line_is_printed_before_the_retry_confirms_it(explained):
    finding, printed = explained(has_crumb=True)
    line = f"bad_values.py:{finding.sites[0].line} in forward"
    assert f"{TITLE}, in full below\n{MESSAGE}\n" in printed and line in printed
    assert finding.evidence["found_by"] == "its breadcrumb; confirmed by a retry on the CPU"
    assert (finding.message, finding.evidence["dataset_indices"]) == (MESSAGE, [bad_values.BAD])
    assert torch.load(finding.evidence["batch_file"])["batch"][1][BAD_ROW] == 10


def test_batch_is_printed_before_the_retry_finds_the_line(explained):
    finding, printed = explained(has_crumb=False)
    assert printed.endswith(f"below\nThe GPU failed with an assert in batch {BAD_BATCH}.\n")
    assert (finding.message, finding.evidence["found_by"]) == (MESSAGE, "a retry on the CPU")
    assert finding.evidence["tried"][0] == "breadcrumbs: all in range"


@pytest.mark.parametrize("options", [{"retry_timeout_s": None}, {"ignore": ["device-assert"]}])
def test_nothing_comes_ahead_of_a_finding_that_has_no_wait_or_is_ignored(explained, options):
    finding, printed = explained(has_crumb=True, **options)
    assert finding.message == MESSAGE and "[syncguard] device-assert" not in printed
