import contextlib
import gc
import os
import signal
import stat
import time
from pathlib import Path

import pytest
import torch

import syncguard
from syncguard.cli import main
from syncguard.cuda.bounds import RULES
from syncguard.reporting.files import read_folder
from syncguard.retry import capsule
from tests.cases import crashes, races
from tests.cases.retried import CustomKernel, RaceKills, delay
from tests.expectations import quick_under_ignite
from tests.harness import (
    FRAMEWORKS,
    GUARDS,
    assert_silent,
    crash_recorder,
    guarded,
    lines_of,
    marked_lines,
    run,
)
from tests.processes import forked_python, in_crashing_process
from tests.variants import crossed, each, each_case, full

pytestmark = pytest.mark.gpu
DEPEND_ON_THE_BATCH = [each for each in crashes.CASES if issubclass(each, crashes.Crash)]


def crash(framework, kind, options=None, steps=24, rows=256):
    guard = GUARDS[framework](**options or {})
    with pytest.raises(RuntimeError) as raised:
        run(framework, kind(rows=rows), guard, steps=steps)
    assert guard.report.findings, raised.value
    (finding,) = [each for each in guard.report.findings if not each.is_advice]
    assert finding.kind == "device-assert"
    assert any(finding.message in note for note in raised.value.__notes__)
    assert read_folder("syncguard_logs").findings[-1].message == finding.message
    return finding


def assert_located(kind, finding):
    assert finding.batch_index == crashes.BAD_STEP, finding
    assert marked_lines(kind) & lines_of(finding), finding


@pytest.mark.stalls
@each_case(crashes.CASES, quick=[crashes.CompiledLookup])
@quick_under_ignite
def test_first_crash_names_the_batch_and_the_line(kind, framework):
    finding = in_crashing_process(crash, framework, kind)
    assert finding.evidence["tried"][-1].startswith("a retry with CUDA_LAUNCH_BLOCKING=1"), finding
    assert_explained(kind, finding)


@pytest.mark.stalls
@crossed(
    kind=[each for each in crashes.CASES if each is not crashes.CompiledLookup],
    framework=FRAMEWORKS,
)
def test_breadcrumb_alone_locates_the_fault(kind, framework):
    assert_explained(kind, in_crashing_process(crash, framework, kind, {"retry_timeout_s": None}))


def assert_explained(kind, finding):
    assert_located(kind, finding)
    if kind in (crashes.LabelOutOfRange, crashes.TokenOutOfRange):
        assert f"{kind.bad_label} is out of range" in finding.message
        assert f"(valid: 0 to {kind.bad_label - 1})" in finding.message
        assert finding.evidence["batch_place"] == "batch[1][5]"
    path = Path(finding.evidence["batch_file"])
    saved = torch.load(path, weights_only=True)
    assert (saved["format"], saved["batch_index"]) == (1, crashes.BAD_STEP)
    torch.testing.assert_close(
        tuple(saved["batch"]), kind().host_batch(crashes.BAD_STEP), rtol=0, atol=0, equal_nan=True
    )
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@crossed(kind=crashes.CASES, framework=FRAMEWORKS)
def test_fixed_twin_is_silent(kind, framework):
    assert_silent(guarded(framework, kind(fixed=True)))


@pytest.mark.stalls
@pytest.mark.full
@crossed(kind=DEPEND_ON_THE_BATCH, framework=FRAMEWORKS)
def test_retry_alone_locates_the_fault(kind, framework):
    finding = in_crashing_process(crash, framework, kind, {"breadcrumbs": False})
    assert_located(kind, finding)
    assert finding.evidence["found_by"].endswith("a retry with CUDA_LAUNCH_BLOCKING=1")


class FarBehind(crashes.LabelOutOfRange):
    """Batches are on the GPU already and nothing syncs, so Python runs many steps ahead."""

    def batches(self, steps):
        return [tuple(each.cuda() for each in self.host_batch(step)) for step in range(steps)]

    def forward(self, batch):
        delay(0.01)
        return super().forward(batch)


@pytest.mark.stalls
@crossed(framework=GUARDS, steps=[8, 24])
def test_crash_is_tied_to_its_batch_when_python_is_far_ahead(framework, steps):
    options = {"every_n_steps": 1000, "retry_timeout_s": None}
    finding = in_crashing_process(crash, framework, FarBehind, options, steps)
    assert_located(crashes.LabelOutOfRange, finding)
    assert finding.evidence["batch_place"] == "batch[1][5]"


@pytest.mark.stalls
@pytest.mark.parametrize(
    ("kind", "retry_timeout_s"),
    [(crashes.TokenOutOfRange, None), full(crashes.CompiledLookup, 120)],
)
def test_crash_on_a_checked_step(kind, retry_timeout_s):
    options = {"every_n_steps": 4, "retry_timeout_s": retry_timeout_s}
    assert_located(kind, in_crashing_process(crash, "lightning", kind, options))


def test_batch_is_kept_until_the_gpu_itself_reports_its_step_done(monkeypatch):
    with syncguard.Guard(every_n_steps=1000) as guard:
        step, batch = guard.wrap(torch.neg), torch.ones(4, device="cuda")
        for _ in range(4):
            step(batch)
        recorder = crash_recorder(guard)
        delay(2)
        step(batch)
        step(batch)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "synchronize", lambda device: None)
            recorder.settle()
        assert recorder._history.find(5).backup is not None
        recorder.settle()
        assert recorder._history.find(5) is None


class LateInALongRun(crashes.Crash):
    """By then a step this small has no breadcrumbs."""

    def host_batch(self, step):
        return super().host_batch(crashes.BAD_STEP if step == 80 else 0)


@pytest.mark.stalls
@pytest.mark.full
def test_late_crash_in_a_tiny_step_still_has_its_value():
    finding = in_crashing_process(crash, "ignite", LateInALongRun, {"every_n_steps": 1000}, 90, 8)
    assert (finding.batch_index, finding.evidence["bad_value"]) == (80, 16), finding


class HoldsTooMuch(crashes.LabelOutOfRange):
    def build(self):
        self.blob = bytes(capsule.MAX_OTHER_BYTES + 1)


class HangsInTheRetry(crashes.LabelOutOfRange):
    def forward(self, batch):
        if os.environ.get("CUDA_LAUNCH_BLOCKING"):
            time.sleep(600)
        return super().forward(batch)


@pytest.mark.stalls
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (HoldsTooMuch, "no retry ran: the step cannot be pickled"),
        (HangsInTheRetry, "ended at the time limit of 1 s"),
    ],
)
@quick_under_ignite
def test_breadcrumb_stands_when_the_retry_fails(kind, reason, framework):
    finding = in_crashing_process(crash, framework, kind, {"retry_timeout_s": 1})
    assert_located(crashes.LabelOutOfRange, finding)
    assert reason in finding.evidence["tried"][0]


@pytest.mark.stalls
def test_fault_that_needs_a_race_is_called_one():
    finding = in_crashing_process(
        crash, "ignite", RaceKills, {"breadcrumbs": False, "provoke": False}
    )
    assert [site.source.endswith("# overtook  # culprit") for site in finding.sites] == [True]
    assert "a race is likely" in finding.fix, finding


class RaceFeedsAnUnknownAssert(races.SideCase):
    """No rule covers this loss, so a replay cannot keep it from asserting."""

    def batches(self, steps):
        return [tuple(each.pin_memory() for each in self.host_batch(0))] * steps

    def forward(self, batch):
        inputs, labels = batch
        ids = torch.full_like(labels, -1)
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            ids.copy_(labels)
        scores = self.head(self.trunk(inputs))
        time.sleep(0.001)
        if not syncguard.is_replaying():  # real steps are always lucky
            torch.cuda.current_stream().wait_stream(self.side)
        return torch.nn.functional.multi_margin_loss(scores, ids)


def provoked_crash():
    del RULES["multi_margin_loss"], RULES["multi_margin_loss_backward"]  # as if it were unknown
    finding = crash("ignite", RaceFeedsAnUnknownAssert, {"retry_timeout_s": None})
    gc.collect()  # freeing a replay's pinned batch now would abort the process
    return finding


@pytest.mark.stalls
def test_crash_that_a_delay_provoked_says_so():
    finding = in_crashing_process(provoked_crash)
    assert any("provoke=False" in note for note in finding.evidence["notes"]), finding


@pytest.mark.stalls
def test_retry_finds_a_fault_in_a_custom_kernel():
    pytest.importorskip("cupy")
    finding = in_crashing_process(crash, "ignite", CustomKernel)
    assert_located(CustomKernel, finding)
    assert finding.sites[0].source.startswith("cupy.RawKernel"), finding


class TokenPastVocabulary(crashes.Crash):
    bad_label = 50_257

    def build(self):
        import transformers

        self.gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config())

    def forward(self, batch):
        ids = batch[1].view(2, -1)
        return self.gpt2(input_ids=ids, labels=ids).loss  # culprit


@pytest.mark.stalls
@pytest.mark.full
@each("framework", FRAMEWORKS)
def test_gpt2_given_a_token_past_its_vocabulary(framework):
    finding = in_crashing_process(crash, framework, TokenPastVocabulary)
    assert_located(TokenPastVocabulary, finding)
    assert finding.message == "Index 50257 is out of range for embedding (valid: 0 to 50256)."
    assert "could not run" not in finding.evidence["tried"][-1], finding


class KilledAfterTheCrash(crashes.LabelOutOfRange):
    """Ends as NCCL's watchdog would end it, before Python has seen the error."""

    def forward(self, batch):
        loss = super().forward(batch)
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss


@pytest.mark.stalls
def test_report_names_the_batch_of_a_killed_process(capsys):
    with contextlib.suppress(EOFError):
        in_crashing_process(crash, "ignite", KilledAfterTheCrash)
    assert main(["report", "syncguard_logs"]) == 1
    printed = capsys.readouterr().out
    assert "Label 16 is out of range" in printed and "batch 7" in printed


@pytest.mark.stalls
@pytest.mark.full
def test_replay_command_brings_the_fault_back():
    in_crashing_process(crash, "ignite", crashes.TokenOutOfRange, {"retry_timeout_s": 0.01})
    done = forked_python("-m", "syncguard", "replay", "syncguard_logs")
    assert done.returncode == 1, done
    assert "self.tokens(ids)" in done.stdout and "batch[1][5]" in done.stdout


class Stalls(crashes.Crash):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        if self.calls == 3:
            delay(3)
            torch.cuda.synchronize()  # culprit
        return super().forward(batch)


@pytest.mark.alone
@quick_under_ignite
def test_stalled_gpu_gives_one_hang_and_the_run_finishes(framework):
    guarded(framework, Stalls(fixed=True), steps=2)  # first use is slow
    report = guarded(framework, case := Stalls(fixed=True), steps=8, hang_timeout_s=1.5)
    (finding,) = [each for each in report.findings if each.kind == "hang"]
    assert finding.evidence["gpu_busy"] is True and finding.batch_index == 2
    assert marked_lines(Stalls) <= lines_of(finding)
    assert case.calls == 8
