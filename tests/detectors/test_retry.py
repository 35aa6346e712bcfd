"""The capsule and the child process, for real, on the CPU, where a bad index raises at once."""

import json
import os
import stat
import textwrap
import time
import uuid
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine

from ignite_syncguard.adapter import EngineAdapter
from lightning_syncguard.adapter import TrainerAdapter
from syncguard.cli import main
from syncguard.cuda.bounds import RULES
from syncguard.cuda.kernel_overrides import Overrides
from syncguard.detectors.crashes import messages
from syncguard.detectors.crashes.ring_buffer import (
    CRUMB_BYTES,
    EXTREMES_AT,
    SIZE,
    Crumb,
    Ring,
    StepRecord,
)
from syncguard.findings import Finding
from syncguard.reporting import console
from syncguard.retry import capsule, launcher, operands, origins, saved_batch, turns
from syncguard.retry.subject import Subject
from syncguard.runtime.adapter import Step
from syncguard.runtime.recent.samples import Samples
from syncguard.runtime.recent.weight_backup import WeightBackup
from syncguard.state.snapshot import graph_from
from tests.cases import bad_values, crashes
from tests.cases.base import Loader
from tests.harness import QUIET, Module, lines_of, marked_lines, step_for
from tests.processes import forked_python
from tests.retries import forked_retries  # noqa: F401

STEP = StepRecord(8, "train", 7, 7)


def retried(run, batch, timeout_s=120):
    layers = graph_from({"self": run}).layers
    path = capsule.write(Path(), capsule.Contents(run, batch), WeightBackup(), layers)
    return messages.crash_finding(
        Subject(STEP, saved_batch.plain(batch)), None, launcher.run(path, None, timeout_s)
    )


@pytest.mark.parametrize("loop", ["train", "validate"])
def test_lightning_step_is_rebuilt(loop):
    case = crashes.LabelOutOfRange(rows=8)
    trainer = pl.Trainer(accelerator="cpu", max_steps=2, precision="bf16-mixed", **QUIET)
    trainer.fit(Module(case), Loader(case, 2))
    runner = TrainerAdapter(trainer, loop)
    runner.step_arguments = (2,)
    finding = retried(runner.standalone_step(Step(runner, print, 7, 7, 7)), case.host_batch(7))
    assert finding.message == "Label 16 is out of range for nll_loss (valid: 0 to 15)."
    assert finding.evidence["batch_place"] == "batch[1][5]"
    assert marked_lines(type(case)) <= lines_of(finding)


@pytest.mark.parametrize("cold", [True])
def test_ignite_step_with_compiled_code_is_rebuilt_whatever_the_working_directory_holds(cold):
    Path("cloudpickle.py").write_text("raise SystemExit('not the real one')")
    case = crashes.CompiledLookup(rows=8)
    case.device = "cpu"
    step = step_for(case)
    runner = EngineAdapter(Engine(lambda engine, batch: step(batch)), "step", [])
    finding = retried(runner.standalone_step(Step(runner, print, 8, 7, 8)), case.host_batch(7))
    assert finding.message == "Index 16 is out of range for indexing (valid: -16 to 15)."
    assert marked_lines(type(case)) <= lines_of(finding)


class Language(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.GPT2Config(
            vocab_size=256, n_positions=8, n_embd=8, n_layer=1, n_head=1
        )
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, batch):
        return self.model(**batch).loss


def test_position_past_the_table_is_not_taken_for_a_token():
    finding = retried(Language(), {"input_ids": torch.tensor([[8] * 9, [3] * 9])})
    assert (finding.sites[0].layer, finding.evidence["bad_value"]) == ("model.transformer.wpe", 8)
    assert finding.sites[0].library.file.endswith("modeling_gpt2.py")
    assert "has 8 positions" in finding.fix and "token" not in finding.fix
    assert "batch_place" not in finding.evidence


def test_token_past_the_vocabulary_is_placed_in_the_field_that_it_came_from():
    ids = torch.tensor([[1, 2], [3, 256]])
    finding = retried(Language(), {"labels": ids.clone(), "input_ids": ids})
    assert finding.evidence["batch_place"] == "batch['input_ids'][1, 1]"
    assert "resize_token_embeddings" in finding.fix


def test_value_that_the_step_works_out_is_tied_to_its_row():
    def step(batch):
        return F.cross_entropy(batch[0], batch[1] + 1)

    batch = torch.ones(4, 3), torch.tensor([0, 1, 2, 1])
    path = capsule.write(Path(), capsule.Contents(step, batch), WeightBackup())
    subject = Subject(STEP, batch, Samples(7, [40, 41, 42, 43], None, True))
    evidence = messages.crash_finding(subject, None, launcher.run(path, None, 120)).evidence
    assert evidence["sample"] == "dataset index 42, in row 2" and "batch_place" not in evidence


def test_breadcrumb_is_placed_only_in_a_field_with_both_its_extremes():
    batch = {"ids": torch.tensor([[9, 200]]), "labels": torch.tensor([[-100, 9]])}
    crumbs = [Crumb(1, "nll_loss", "label", (), "", 0, 8, low, 9, "", -100) for low in (0, 1)]
    subject = Subject(STEP, batch)
    found = [messages.crash_finding(subject, each, launcher.Retry()).evidence for each in crumbs]
    assert [each.get("batch_place") for each in found] == ["batch['labels'][0, 1]", None]


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        ("CUDA error: device-side assert triggered", " with an assert"),
        (
            "Triton Error [CUDA]: an illegal memory access was encountered",
            " with an illegal memory access",
        ),
        ("CUDA error: misaligned address", " with a misaligned access"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", ""),
    ],
)
def test_finding_says_which_fault_it_was_and_keeps_its_kind(error, fault):
    finding = messages.crash_finding(Subject(STEP), None, launcher.Retry(), error=error)
    assert finding.message.startswith(f"The GPU failed{fault} in batch")
    assert finding.kind == "device-assert"


def normalize(rows):
    """It fails as a CPU does, in a call that looks like the launch of a Triton kernel."""
    unused, result, index = rows + 1, rows.half(), len(rows)
    torch.Tensor.__getitem__(
        result,
        index + rows.stride(0),
    )
    return unused


def test_finding_shows_the_tensors_of_the_call_that_failed():
    finding = retried(normalize, torch.ones(3, 5))
    assert finding.evidence["operands"] == ["result: float16 [3, 5]", "rows: float32 [3, 5]"]
    assert "tensors there  result: float16 [3, 5]" in console.render_finding(finding)


def test_loss_is_not_shown_as_a_tensor_of_a_backward_kernel():
    loss = (weight := torch.ones(2, requires_grad=True)).square().sum()
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace") as raised:
        loss.backward()
    assert operands.of_error(raised.value) == []


@pytest.mark.parametrize(
    ("elements", "error", "is_blamed"),
    [
        (2**31 + 1, "an illegal memory access was encountered", True),
        (2**31, "an illegal memory access was encountered", False),
        (2**31 + 1, "device-side assert triggered", False),
    ],
)
def test_illegal_access_beside_a_huge_tensor_says_that_offsets_pass_32_bits(
    elements, error, is_blamed
):
    hidden = torch.empty(elements, dtype=torch.uint8)  # its pages are never touched
    with pytest.raises(IndexError) as raised:
        hidden[elements]
    fault = {"stack": (), "source": "", "operands": operands.of_error(raised.value)}
    retry = launcher.Retry(fault=json.loads(json.dumps(fault)))
    fix = messages.crash_finding(Subject(STEP), None, retry, error=error).fix
    assert fix.startswith("Offsets into hidden pass 2^31, up to 2,147,483,648.") == is_blamed


def test_retries_that_may_fault_a_gpu_take_turns(monkeypatch):
    monkeypatch.setattr(turns, "NAME", f"{turns.NAME}-{uuid.uuid4()}")
    with turns.turn(bool) as is_first:
        waiting = launcher.run(Path("never read"), 0, 0.2)
    with turns.turn(bool) as is_free_again:
        assert is_first and is_free_again and "another job's retry" in waiting.tried[0]


def test_nan_that_reaches_an_assert_is_traced():
    model = bad_values.Classifier(bad_values.Standardize, loss=bad_values.binary)
    batch = [torch.rand(4, bad_values.WIDTH), torch.arange(4)]
    batch[0][2] = 0
    contents = capsule.Contents(model, batch)
    contents.traces = ((capsule.Contents(model, batch), ("forward",)),)
    path = capsule.write(Path(), contents, WeightBackup(), graph_from({"self": model}).layers)
    subject = Subject(STEP, batch, Samples(7, [40, 41, 42, 43], None, True))
    finding = messages.crash_finding(subject, None, launcher.run(path, None, 120))
    assert [(s.role, s.operation, s.layer) for s in finding.sites] == [
        ("failed", "binary_cross_entropy", ""),
        ("began", "div", "first"),
    ]
    assert finding.evidence["dataset_indices"] == [42]


def test_step_that_keeps_an_autograd_node_is_retried():
    table = torch.nn.Embedding(4, 2)
    table.latest = [
        table(torch.tensor([1])).grad_fn,
        torch.ones(1, requires_grad=True).exp().grad_fn,
    ]
    assert retried(table, torch.tensor([1, 4])).message.startswith("Index 4 is out of range")


@pytest.mark.parametrize("kind", ["stream-race", "batch-not-ready", "batch-overwritten"])
def test_crash_points_to_an_earlier_race_but_not_to_a_host_sync(kind):
    sync, race = (Finding(kind=each, message="", fix="", step=3) for each in ("host-sync", kind))
    assert origins.after_a_race([sync]) == []
    assert f"{kind} found at step 3" in origins.after_a_race([sync, race])[0]


def test_retry_that_passes_names_no_line():
    finding = retried(torch.nn.DataParallel(torch.nn.Embedding(3, 2)), torch.tensor([2]))
    assert not finding.sites
    assert finding.evidence["tried"] == ["a retry on the CPU: the step ran without a fault"]


def test_retry_that_hangs_is_ended():
    finding = retried(time.sleep, 600, timeout_s=0.2)
    assert finding.evidence["tried"] == ["a retry on the CPU: ended at the time limit of 0.2 s"]


def test_unrelated_error_is_not_taken_for_the_fault():
    finding = retried(lambda batch: batch[5], [])
    assert (
        not finding.sites and "could not run the step (IndexError" in finding.evidence["tried"][0]
    )


SCRIPT = """
    import pathlib, threading, torch
    from torch.utils.tensorboard import SummaryWriter
    from syncguard.retry import capsule
    from syncguard.runtime.recent import weight_backup

    with open("starts", "a") as file:
        file.write("x")
    table, writer, lock = torch.nn.Embedding(3, 2), SummaryWriter("board"), threading.Lock()

    @torch.library.custom_op("script::twice", mutates_args=())
    def twice(ids: torch.Tensor) -> torch.Tensor:
        return ids * 2

    def step(batch):
        with lock:
            writer.add_scalar("size", len(batch))
        return table(twice(batch["ids"]))

    batch = {"ids": torch.tensor([1, 4])}
    capsule.write(pathlib.Path(), capsule.Contents(step, batch), weight_backup.WeightBackup())
"""


@pytest.mark.parametrize("start", ["train.py", "main.py"])
def test_replay_command_never_runs_the_users_script_again(start, capsys):
    Path("train.py").write_text(textwrap.dedent(SCRIPT))
    Path("main.py").write_text("import train")
    forked_python(start).check_returncode()
    assert main(["replay", "."]) == 1
    printed = capsys.readouterr().out
    assert "Index 8 is out of range" in printed and "train.py:18" in printed
    assert Path("starts").read_text() == "x"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torch": "1.0"}, "was made with torch 1.0"),
        ({"python": "2.7.18"}, "was made with python 2.7.18"),
        ({"format": 2}, "has format 2"),
        (None, "is not a SyncGuard capsule"),
    ],
)
def test_foreign_capsule_is_refused(change, message, capsys):
    path = capsule.write(Path(), capsule.Contents(print, 1), WeightBackup())
    header, _, rest = path.read_bytes().partition(b"\n")
    header = json.dumps(json.loads(header) | change).encode() if change else b"\x80junk"
    path.write_bytes(header + b"\n" + rest)
    assert main(["replay", "."]) == 2
    assert message in capsys.readouterr().err


def test_replay_help_warns_of_the_pickle(capsys):
    with pytest.raises(SystemExit):
        main(["replay", "--help"])
    assert "loads a pickle" in capsys.readouterr().out
    assert main(["replay", "."]) == 2


@dataclass
class Sample:
    fields: UserDict
    pair: tuple


def test_saved_batch_is_private_and_loads_with_weights_only():
    pair = namedtuple("Pair", "values path")(np.arange(3), Path("a.png"))
    batch = Sample(UserDict(ids=torch.arange(1000)[2:4]), pair)
    path = saved_batch.save(Path(), saved_batch.plain(batch), STEP, rank=3)
    saved = torch.load(path, weights_only=True)
    assert (saved["format"], saved["rank"], saved["batch_index"]) == (1, 3, 7)
    assert saved["batch"]["fields"]["ids"].untyped_storage().nbytes() == 16
    assert saved["batch"]["pair"][0].tolist() == [0, 1, 2] and saved["batch"]["pair"][1] == "a.png"
    assert os.name != "posix" or stat.S_IMODE(path.stat().st_mode) == 0o600


def test_saved_batch_of_format_1_still_opens():
    step, batch = saved_batch.load(Path(__file__).parent / "format1")
    assert (step.loop, step.number, step.batch_index) == ("train", 41, 7)
    assert batch["ids"].tolist() == [[3, 50257]] and batch["files"] == ("a.txt", None)


def test_ring_blames_the_first_unfinished_step_unless_a_crumb_knows_better():
    memory = bytearray(SIZE)
    ring = Ring(memory, new=True)
    site = {"operator": "gather", "noun": "index", "dtype": "int64", "stack": [], "source": ""}
    site["exempt"] = -100
    place = ring.add_site(site)
    offsets = []
    for serial in (1, 2, 3):
        ring.start_step(serial, "validate", 40, serial - 1)
        offsets.append(EXTREMES_AT[0] + CRUMB_BYTES * ring.add_crumb(serial, place, 0, 9))
    memory[offsets[0] : offsets[0] + 16] = np.array([-100, 9]).tobytes()
    assert Ring(bytes(memory)).culprit() == (StepRecord(1, "validate", 40, 0), None)
    memory[offsets[1] : offsets[1] + 16] = np.array([-1, 5]).tobytes()
    step, crumb = Ring(bytes(memory)).culprit()
    assert (step.batch_index, crumb.bad_value) == (1, -1)
    assert np.isnan(Crumb(1, "", "", (), "", 0, 1, np.nan, np.nan).bad_value)


IDS, TABLE = torch.tensor([1, 7, -9]), torch.ones(5, 4, requires_grad=True)
BAD_CALLS = {
    "embedding": lambda: F.embedding(IDS, TABLE),
    "embedding_bag": lambda: F.embedding_bag(IDS, TABLE, torch.tensor([0])),
    "nll_loss": lambda: F.cross_entropy(TABLE[:3], IDS),
    "indexing": lambda: TABLE[:, IDS],
    "index_put": lambda: TABLE.clone().index_put_((IDS,), torch.ones(4)),
    "index_select": lambda: TABLE.index_select(1, IDS),
    "index_add": lambda: TABLE.index_add(0, IDS, TABLE[:3]),
    "gather": lambda: TABLE.gather(1, IDS[None]),
    "scatter": lambda: TABLE.scatter(1, IDS[None], 1.0),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(TABLE / 0 * 0, TABLE.detach()),
    "multinomial": lambda: torch.multinomial(torch.zeros(3), 1),
    "masked_scatter": lambda: torch.ones(3).masked_scatter(IDS != 0, torch.ones(1)),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_rule_sees_the_bad_call_and_defuses_it(name):
    with pytest.raises((IndexError, RuntimeError)):
        BAD_CALLS[name]()
    broken = []

    def handler(operator, args, kernel):
        for limit in RULES[operator].limits(args):
            if not ((limit.checked() >= limit.low) & (limit.checked() <= limit.high)).all():
                broken.append(RULES[operator].name)
        return kernel(*RULES[operator].clamp(args))

    overrides = Overrides(handler, backend="CPU")
    try:
        result = BAD_CALLS[name]()
        if result.requires_grad:
            result.sum().backward()
    finally:
        overrides.close()
    assert broken[0] == name


def test_legal_negative_indices_and_ignored_labels_stay():
    def results():
        table = torch.arange(20.0).view(5, 4)
        copied = torch.zeros(2).copy_(2.5)
        return (
            table[torch.tensor([-2])],
            F.cross_entropy(table[:2], torch.tensor([-100, 2])),
            copied,
        )

    def handler(name, args, kernel):
        return kernel(*(RULES[name].clamp(args) if name in RULES else args))

    expected = results()
    overrides = Overrides(handler, [*RULES, "copy_"], "CPU")
    try:
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    finally:
        overrides.close()
