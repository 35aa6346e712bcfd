from pathlib import Path

import pytest
import tokenizers
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from syncguard.cli import main
from syncguard.reporting.files import read_folder
from tests.expectations import needs_flight_recorder
from tests.harness import DEVICES, bugs
from tests.manual import assert_as_shown
from tests.processes import forked_python
from tests.variants import full

EXAMPLES = Path(__file__).parents[1] / "examples"
KINDS = {
    "ring_of_buffers": "batch-overwritten",
    "frozen_network": "stream-race",
    "average_in_a_callback": "stream-race",
    "branch_on_a_copy": "early-host-read",
    "shared_buffer": "batch-overwritten",
    "bad_index": "device-assert",
    "black_image": "non-finite",
}


def example(name, *args, device="cuda"):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return forked_python(EXAMPLES / f"{name}.py", *args, **hidden)


def results():
    (summary,) = Path().rglob("summary-rank0*")
    return read_folder(summary.parent)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.stalls] * (name == "bad_index")) for name in KINDS],
)
def test_broken_example_gives_its_finding(name):
    done = example(name)
    (finding,) = bugs(results())
    assert finding.kind == KINDS[name], done.stderr
    assert any(site.file.endswith(f"{name}.py") for site in finding.sites)
    assert done.returncode == (name == "bad_index"), done.stderr
    if Path("lightning_logs").exists():
        tags = EventAccumulator("lightning_logs/version_0").Reload().Tags()
        assert "syncguard/findings" in tags["scalars"] and tags["tensors"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_fixed_example_is_silent(name):
    done = example(name, "--fixed")
    assert done.returncode == 0, done.stderr
    assert not bugs(results()) and results().checks >= 3 and results().cuda_checked


def test_nan_example_needs_no_gpu():
    done = example("black_image", device="cpu")
    assert "div in layer standardize made a NaN" in done.stderr and done.returncode == 0
    assert "dataset index 3214" in done.stderr
    assert_as_shown("non-finite", done.stderr)


@pytest.mark.full
@needs_flight_recorder
def test_rank_example_is_reported_once_before_gloo_aborts_and_its_twin_ends():
    done = example("one_rank_logs", device="cpu")
    assert done.returncode and done.stderr.count("rank 0 reduces a metric") == 1, done.stderr
    assert "rank-mismatch" in str(EventAccumulator("lightning_logs/version_0").Reload().Tags())
    twin = example("one_rank_logs", "--fixed", device="cpu")
    assert_as_shown("rank-mismatch", done.stderr)
    assert twin.returncode == 0 and "rank-mismatch" not in twin.stderr, twin.stderr


def test_drift_example_names_its_line_and_its_twin_is_silent():
    said = [example("bypassed_wrapper", *twin, device="cpu") for twin in ([], ["--fixed"])]
    assert [each.stderr.count("[syncguard] rank-drift") for each in said] == [1, 0], said
    assert "head.module(features)" in said[0].stderr and not any(e.returncode for e in said)
    assert_as_shown("rank-drift", said[0].stderr)


def test_example_of_two_runs_prints_what_the_manual_shows_and_its_twin_agrees(capsys):
    assert not example("two_runs").returncode and main(["compare", "first", "second"]) == 1
    assert capsys.readouterr().out in (EXAMPLES.parent / "docs" / "results-vary.md").read_text()
    assert not example("two_runs", "--fixed").returncode
    assert main(["compare", "first", "second"]) == 0


def test_example_says_when_there_is_no_gpu():
    done = example("bad_index", device="cpu")
    assert (done.returncode, "needs a CUDA GPU" in done.stderr) == (2, True)


def assert_fine_tuned(done, steps):
    assert done.returncode == 0, done.stderr
    log = EventAccumulator("lightning_logs/version_0").Reload()
    assert len(log.Scalars("loss")) == steps
    assert log.Scalars("syncguard/checks")[-1].value == results().checks > 0
    assert not bugs(results())


@pytest.mark.parametrize("device", DEVICES)
def test_language_model_from_a_config(device):
    done = example(
        "finetune_language_model", "--model", "./no/such/model", "--steps", "6", device=device
    )
    assert "Building from a config" in done.stderr
    assert_fine_tuned(done, 6)


def test_language_model_by_name():
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("saved")
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    transformers.LlamaForCausalLM(config).save_pretrained("saved")
    done = example("finetune_language_model", "--model", "saved", "--steps", "2", device="cpu")
    assert "Building from a config" not in done.stderr
    assert_fine_tuned(done, 2)


@pytest.mark.parametrize(
    ("name", "kind", "source"),
    [
        ("varying_results", "nondeterministic", "default_rng(self.generator)"),
        ("padded_rows", "uninitialized-read", "rows.new_empty(shape)"),
        ("save_in_a_thread", "torn-checkpoint", "model.state_dict()"),
        full("stalled_loader", "hang", "time.sleep(2)"),
    ],
)
def test_example_of_a_cause_names_its_line_and_its_twin_is_silent(name, kind, source):
    done, twin = (example(name, *flags, device="cpu") for flags in ([], ["--fixed"]))
    assert not (done.returncode or twin.returncode), (done.stderr, twin.stderr)
    assert f"[syncguard] {kind}" in done.stderr and source in done.stderr, done.stderr
    assert f"[syncguard] {kind}" not in twin.stderr, twin.stderr
    assert_as_shown(kind, done.stderr)
