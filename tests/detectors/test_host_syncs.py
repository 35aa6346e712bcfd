import time
import traceback
import warnings

import pytest
import torch

import syncguard
from tests.cases import healthy, more_races, syncs
from tests.cases.base import Case
from tests.expectations import LARGE, quick_under_ignite, quick_under_lightning
from tests.harness import FRAMEWORKS, bugs, guarded, lines_of, marked_lines, seed
from tests.processes import in_new_process
from tests.variants import crossed

pytestmark = pytest.mark.gpu


def listed_in(report, file):
    found = [each for each in report.findings if each.kind == "host-sync"]
    return [each for each in found if each.sites[0].file.endswith(file)]


def assert_four_are_named(framework):
    found = listed_in(guarded(framework, syncs.FourHiddenSyncs(rows=LARGE), steps=8), "syncs.py")
    places = {(each.sites[0].file, each.sites[0].line) for each in found}
    assert places == marked_lines(syncs.FourHiddenSyncs), found
    causes = {each.sites[0].source.split()[0]: each.evidence["cause"] for each in found}
    assert causes == {
        "if": "a branch needs the value on the CPU",
        "scale": "a blocking or unpinned copy to the GPU",
        "penalty": "the result's size depends on the data",
        "self.last": "copies a number to the CPU",
    }
    return found


@quick_under_lightning
def test_four_hidden_syncs_are_named(framework):
    assert_four_are_named(framework)
    fixed = guarded(framework, syncs.FourHiddenSyncs(fixed=True), steps=8)
    assert fixed.checks == 2 and not listed_in(fixed, "syncs.py") + listed_in(fixed, "base.py")


class BehindABacklog(Case):
    """The read waits for 60 ms. The host's work comes before it, or else after it."""

    def forward(self, batch):
        torch.cuda._sleep(120_000_000)
        time.sleep(0.02 * self.fixed)
        self.first = batch[1][0].item()  # culprit
        time.sleep(0.02 * (not self.fixed))
        return super().forward(batch)


@pytest.mark.alone
@quick_under_ignite
@pytest.mark.parametrize("fixed", [False, True])
def test_long_wait_is_printed_only_if_the_gpu_then_stands_idle(framework, fixed, capsys):
    report = guarded(framework, BehindABacklog(fixed=fixed), steps=8)
    (sync,) = listed_in(report, "test_host_syncs.py")
    assert sync.evidence["wait_ms"] > 25
    assert sync.evidence["cost_ms"] == pytest.approx(0 if fixed else 20, abs=3)
    assert capsys.readouterr().err.count("[syncguard] host-sync") == (not fixed)


def after_a_profiler():
    with torch.profiler.profile():
        torch.ones(1, device="cuda").add_(1)
    return len(assert_four_are_named("ignite"))


def test_the_fallback_names_them_too():
    assert in_new_process(after_a_profiler) == 4


@crossed(
    kind=[more_races.SyncHidesMissingJoin, more_races.ItemHidesMissingJoin], framework=FRAMEWORKS
)
def test_sync_that_hides_a_race_is_marked(kind, framework):
    report = guarded(framework, kind())
    (finding,) = listed_in(report, "more_races.py")
    assert not bugs(report)
    assert finding.evidence["verdict"] == "hides a race", report
    assert marked_lines(more_races.SyncHidesMissingJoin) <= lines_of(finding)
    (finding,) = listed_in(guarded(framework, kind(fixed=True)), "more_races.py")
    assert finding.evidence["verdict"] == "no race within this step"


def test_print_and_copies_are_listed_with_their_counts():
    def step(batch):
        print(batch[0])
        for _ in range(3):
            batch.cpu()
        return batch.nonzero()

    report = syncguard.check(step, torch.ones(4, device="cuda"))
    found = {each.sites[0].source: each.evidence for each in report.findings}
    assert found["print(batch[0])"]["cause"] == "printing needs the values on the CPU"
    assert found["batch.cpu()"]["count"] == 3
    assert found["return batch.nonzero()"]["verdict"] == "not tested"
    assert not any("non_blocking" in each.fix for each in report.findings)


def syncs_of_faster_rcnn():
    """The guard's sites in torchvision, and the lines at which torch itself warns."""
    seed()
    (step, (batch, *_), _), warned = healthy.faster_rcnn(), set()
    step(batch)
    sites = [each.sites[0] for each in syncguard.check(step, batch).findings if each.is_host_sync]

    def note(message, *_):
        frames = [each for each in traceback.extract_stack() if "torchvision" in each.filename]
        if frames and "synchronizing" in str(message):
            warned.add((frames[-1].filename, frames[-1].lineno))

    warnings.simplefilter("always")
    warnings.showwarning = note
    torch.cuda.set_sync_debug_mode("warn")
    step(batch)
    return [each for each in sites if "torchvision" in each.innermost_line[0]], warned


def test_lines_agree_with_torchs_sync_debug_mode():
    """For `torch.ops` calls, torch prints its warning from C++, with no line."""
    pytest.importorskip("torchvision")
    sites, warned = in_new_process(syncs_of_faster_rcnn)
    assert len(warned) > 10 and not warned - {each.innermost_line for each in sites}
    unwarned = {e.innermost_line: e.operation for e in sites if e.innermost_line not in warned}
    assert [*unwarned.values()] == ["torchvision.nms"], unwarned
