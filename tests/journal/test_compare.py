"""`syncguard compare`, on the journals of real runs."""

import json
import shutil
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import syncguard
from syncguard.cli import main
from syncguard.journal import entries, files, thinning
from tests.harness import DEVICES, GUARDS, QUIET, seed
from tests.ranks import on_ranks


class Rows(torch.utils.data.Dataset):
    def __init__(self, change):
        self.inputs, self.change, self.taken = torch.randn(128, 16), change, []

    def __len__(self):
        return 128

    def __getitem__(self, index):
        self.taken.append(index)
        if self.change == "global draw" and len(self.taken) > 7 * 8:
            return self.inputs[index] + torch.rand(()), index % 4
        is_noisy = self.change == "augment" and len(self.taken) > 7 * 8
        return self.inputs[index] + is_noisy * np.random.default_rng().random(), index % 4


class Module(pl.LightningModule):
    """It differs as `change` says, from batch 7 where it can."""

    def __init__(self, change):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))
        self.net[2].bias.data += 0.01 * (change == "weights")
        self.change = change

    def on_train_batch_start(self, batch, batch_idx):
        change = self.change if self.global_step == 7 else ""
        if change == "draw":
            torch.rand(1, device=self.device)
        if change in ("lr", "weight_decay"):
            self.trainer.optimizers[0].param_groups[0][change] = 0.5
        time.sleep(0.1 * (change == "slow host"))

    def training_step(self, batch, batch_idx):
        scale = 1 + 1e-6 * (self.change == "loss" and self.global_step >= 7)
        return F.cross_entropy(self.net(batch[0]), batch[1]) * scale

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(folder, change="", epochs=2, device="cpu", workers=0, resume=None, **options):
    seed()
    shuffling = torch.Generator().manual_seed(int(change == "order"))
    loader = torch.utils.data.DataLoader(
        Rows(change), 8, True, num_workers=workers, generator=shuffling
    )
    guard = GUARDS["lightning"](dirpath=folder, **options)
    trainer = pl.Trainer(device, devices=1, max_epochs=epochs, callbacks=[guard], **QUIET)
    trainer.fit(Module(change), loader, ckpt_path=resume)
    return trainer, guard.report


@pytest.fixture
def compared(capsys):
    def compare(*arguments):
        capsys.readouterr()
        code = main(["compare", *(arguments or ("a", "b")), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert code == result["exit_code"] == (result["cause"] is not None)
        return result

    return compare


def parting(result):
    return result["cause"], result["step"], result["batch_index"], result["differs"]


PARTINGS = {
    "weights": ("initial state", 0, 0, ["net.2.bias"]),
    "order": ("sample order", 0, 0, ["the dataset indices"]),
    "augment": ("batch contents", 7, 7, ["batch[0]"]),
    "draw": ("random state", 7, 7, ["torch's CPU generator"]),
    "lr": ("hyperparameters", 7, 7, ["lr"]),
    "weight_decay": ("hyperparameters", 7, 7, ["a setting of the optimizer"]),
    "loss": ("computation", 7, 7, ["the loss"]),
}


@pytest.mark.parametrize("change", PARTINGS)
def test_cause_is_named_with_its_batch(change, compared):
    fit("a", epochs=1), fit("b", change, epochs=1)
    assert parting(result := compared()) == PARTINGS[change]
    assert result["is_certain"] and result["agree_through"] == (6 if result["step"] else None)


@pytest.mark.parametrize(
    ("change", "advice"), [("augment", "a generator with no seed"), ("global draw", "differs too")]
)
def test_advice_on_a_batch_heeds_the_global_generators(change, advice, capsys):
    fit("a", epochs=1), fit("b", change, epochs=1)
    assert main(["compare", "a", "b"]) == 1
    assert "batch contents" in (printed := capsys.readouterr().out) and advice in printed


@pytest.mark.gpu
def test_causes_are_named_on_the_gpu(compared):
    fit("a", epochs=1, device="cuda")
    expected = PARTINGS | {"draw": ("random state", 7, 7, ["torch's CUDA generator"])}
    for change in ("weights", "draw", "loss"):
        fit(change, change, epochs=1, device="cuda")
        assert parting(compared("a", change)) == expected[change]


@pytest.mark.parametrize("device", DEVICES)
def test_equal_runs_agree_with_workers_a_slower_host_and_other_checks(device, compared):
    fit("a", device=device, workers=2)
    fit("b", "slow host", epochs=1, device=device, every_n_steps=3)
    result = compared()
    assert (result["cause"], result["agree_through"], result["last_steps"]) == (None, 15, [31, 15])


@pytest.mark.parametrize("folder", ["b", "elsewhere"])
def test_resumed_run_says_that_it_repeats_an_epoch(folder, compared, capsys):
    first_epoch = fit("a")[0].train_dataloader.dataset.taken[:128]
    fit("b", epochs=1)[0].save_checkpoint("last.ckpt")
    trainer, report = fit(folder, resume="last.ckpt")
    repeats = trainer.train_dataloader.dataset.taken == first_epoch
    assert repeats or pl.__version__.startswith("2.2."), "only an old Lightning shuffles once more"
    said = "From step 16, this resumed run takes its samples in the order of the epoch that began"
    assert (said in str(report)) == (said in capsys.readouterr().err) == repeats
    assert parting(result := compared("a", folder))[:3] == ("sample order", 16, 0)
    assert result["agree_through"] == (15 if folder == "b" else None)


def engine_run(folder, start=0, epochs=3, restores=("model", "optimizer"), reshuffles=True):
    """It saves its state after the first epoch, and given a `start` it resumes from there."""
    seed()
    model, rows = nn.Linear(4, 1), torch.randn(32, 4)
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}
    sampler = torch.utils.data.DistributedSampler(rows, 1, 0)

    def step(engine, batch):
        parts["optimizer"].zero_grad()
        (loss := model(batch).square().mean()).backward()
        parts["optimizer"].step()
        if engine.state.iteration == 8:
            torch.save({name: each.state_dict() for name, each in parts.items()}, "saved.pt")
        return loss.item()

    engine = Engine(step)
    engine.on(Events.EPOCH_STARTED)(lambda: sampler.set_epoch(engine.state.epoch * reshuffles))
    if start:
        engine.load_state_dict({"iteration": start, "epoch_length": 8, "max_epochs": epochs})
        for name in restores:
            parts[name].load_state_dict(torch.load("saved.pt")[name])
    guard = GUARDS["ignite"](dirpath=folder).attach(engine)
    engine.run(torch.utils.data.DataLoader(rows, 4, sampler=sampler), max_epochs=epochs)
    return guard.report


def test_faithful_resume_agrees_and_one_that_lacks_state_does_not(compared):
    engine_run("a"), engine_run("b", epochs=1)
    assert not engine_run("b", start=8)._coverage.notes
    assert (compared()["cause"], compared()["agree_through"]) == (None, 24)
    engine_run("c", start=8, restores=["model"])
    assert parting(compared("a", "c")) == ("initial state", 9, 0, ["the optimizer's state"])


def test_computation_is_not_certain_after_a_resume_whose_state_was_not_compared(compared):
    engine_run("a"), engine_run("b", start=8, restores=["model"])
    (journal,) = Path("a").glob("journal-*")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if '"state","loop":0,"step":9' not in line))
    result = compared()
    assert (result["cause"], result["is_certain"]) == ("computation", False)
    assert any("lacks some state" in note for note in result["notes"])


def test_job_that_never_reshuffles_is_not_told_that_its_resume_repeats():
    engine_run("a", reshuffles=False)
    assert not engine_run("a", start=16, reshuffles=False)._coverage.notes


def plain_run(folder, steps, odd_step=None, returns_loss=True, lasts=False, **options):
    """One batch is odd, or all from that one on if the change `lasts`."""
    torch.manual_seed(0)
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], 0.01)

    def step(batch):
        optimizer.zero_grad()
        (loss := (weight * batch["x"] - 1) ** 2).backward()
        optimizer.step()
        return loss.detach() if returns_loss else None

    with syncguard.Guard(dirpath=folder, disable=["replays", "crashes"], **options) as guard:
        step = guard.wrap(step)
        for index in range(steps):
            batch = {"x": torch.tensor(index % 5.0)}
            if returns_loss:
                is_odd = index == odd_step or (lasts and index > odd_step)
                batch |= {"x": batch["x"] + is_odd, "<b>id</b>": time.time_ns()}
            weight.data += index == odd_step and not returns_loss
            step(batch)


class Slotted:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows

    def sum(self):
        return self.rows.sum()


@pytest.mark.parametrize(
    ("make", "size", "cause"),
    [
        (Slotted, 8, "batch contents"),
        (torch.Tensor.to_sparse, 8, "computation"),
        (torch.Tensor.clone, 1 << 16, "computation"),
    ],
)
def test_batch_that_was_read_only_in_part_leaves_doubt(make, size, cause, compared):
    weight = nn.Parameter(torch.ones(()))
    for folder in "ab":
        with syncguard.Guard(dirpath=folder, disable=["replays"]) as guard:
            step = guard.wrap(lambda batch: weight * batch.sum())
            for index in range(4):
                rows = torch.ones(size)
                rows[1] += (folder, index) == ("b", 2)
                step(make(rows))
    result = compared()
    assert (result["cause"], result["step"]) == (cause, 2)
    assert result["is_certain"] == (cause == "batch contents")
    assert ("compared only in part" in str(result["notes"])) != result["is_certain"]


def test_input_that_shows_in_the_loss_a_step_later_is_the_probable_cause(compared):
    for folder in "ab":
        weight = nn.Parameter(torch.zeros(()))

        def step(batch, weight=weight):
            (loss := (weight * batch - 1) ** 2).backward()
            weight.data -= 0.1 * weight.grad
            return loss

        with syncguard.Guard(dirpath=folder, disable=["replays"]) as guard:
            list(map(guard.wrap(step), torch.full([4], 1.0 + (folder == "b"))))
    result = compared()
    assert (result["cause"], result["step"], result["is_certain"]) == ("batch contents", 1, False)


def test_weight_that_was_only_sampled_leaves_doubt(compared):
    for folder in "ab":
        table = nn.Embedding.from_pretrained(torch.ones(1 << 19, 4), freeze=False)
        table.weight.data[1, 1] += folder == "b"
        with syncguard.Guard(dirpath=folder, disable=["replays"]) as guard:
            list(map(guard.wrap(lambda row, table=table: table(row).sum()), torch.arange(3)))
    result = compared()
    assert (result["cause"], result["is_certain"]) == ("computation", False)
    assert "the initial state is not ruled out" in str(result["notes"])


def test_thinned_journal_gives_the_span_and_a_harmless_field_is_no_cause(compared):
    plain_run("a", 2320), plain_run("b", 2320, odd_step=2061, lasts=True)
    result = compared()
    assert (result["cause"], result["after_step"], result["step"]) == ("batch contents", 2060, 2064)
    assert result["differs"] == ["batch['x']"] and "batch['<b>id</b>']" in result["notes"][0]


@pytest.mark.parametrize(("lasts", "cause"), [(True, "batch contents"), (False, "computation")])
def test_runs_that_can_afford_different_detail_part_at_the_exact_step(lasts, cause, compared):
    plain_run("a", 300, budget=1.0), plain_run("b", 300, 201, lasts=lasts, budget=1e-6)
    result = compared()
    assert (result["cause"], result["step"], result["agree_through"]) == (cause, 201, 200)
    assert not result["is_certain"] and "probably" in result["summary"]


def test_step_whose_second_batch_differs_is_not_said_to_agree(compared):
    class Late(Module):
        def training_step(self, batch, batch_idx):
            is_odd = self.change and (self.global_step, batch_idx % 2) == (70, 1)
            return super().training_step(batch, batch_idx) + bool(is_odd)

    for folder, change in (("a", ""), ("b", "late")):
        seed()
        options = {"callbacks": [GUARDS["lightning"](dirpath=folder)], **QUIET}
        trainer = pl.Trainer("cpu", max_steps=75, accumulate_grad_batches=2, **options)
        trainer.fit(Late(change), torch.utils.data.DataLoader(Rows(""), 8))
    result = compared()
    assert (result["agree_through"], result["after_step"], result["step"]) == (69, 69, 71)


def test_summary_says_that_the_journal_was_thinned(capsys):
    plain_run("a", 300, budget=1e-6)
    assert "the journal's digests of batches, to keep within" in capsys.readouterr().err


def test_loop_that_gives_no_loss_is_compared_by_its_weights(compared):
    plain_run("a", 20, returns_loss=False), plain_run("b", 20, 10, returns_loss=False)
    result = compared()
    assert (result["cause"], result["after_step"], result["step"]) == ("computation", 7, 16)


def test_page_draws_both_curves_and_keeps_text_as_text(capsys):
    plain_run("a", 12), plain_run("b", 12, odd_step=5)
    assert main(["compare", "a", "b", "--html", "out/page.html"]) == 1
    assert "The runs part at step 5 (batch 5): batch contents." in capsys.readouterr().out
    page = Path("out/page.html").read_text()
    assert page.count("<polyline") == 2 and "step 5: batch contents" in page
    assert "<b>id" not in page and "&lt;b&gt;id" in page


def test_one_folder_twice_compares_its_two_latest_runs(compared):
    for odd_step in (None, 3, None):
        plain_run("a", 6, odd_step)
    assert compared("a", "a")["step"] == 3


def on_two_ranks(folder, odd_rank):
    plain_run(folder, 8, odd_step=5 if dist.get_rank() == odd_rank else None)


def test_rank_on_which_runs_part_is_named(compared):
    on_ranks(2, on_two_ranks, "a", None), on_ranks(2, on_two_ranks, "b", 1)
    assert (compared()["step"], compared()["rank"]) == (5, 1)


def test_million_steps_stay_under_ten_mebibytes():
    """The steps have 64 batches each, with as many fields and groups as the journal keeps."""
    fields = {f"{'n' * 39}{index}": 2**32 - 1 for index in range(8)}
    generators = {f"{'g' * 19}{index}": 2**31 for index in range(4)}
    kept = sum(thinning.is_kept(step, 0, step - 1) for step in range(1_000_000))
    kept += sum(thinning.is_kept(step, part, step) for step in range(99) for part in range(1, 64))
    writer = files.Writer(Path(), entries.Header(1, 0, 1, 0.0, {}))
    writer.add(
        entries.Steps(
            0,
            999_999,
            63,
            999_999,
            999,
            2**31,
            fields,
            generators,
            2**31,
            [1 / 3] * 4,
            2**31,
            repr(1 / 3),
        )
    )
    writer.write()
    (path,) = Path().glob("journal-*")
    assert kept * len(path.read_text().splitlines()[1]) < 9 << 20


def spoil(change):
    (path,) = Path("b").glob("journal-*")
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b'"format":1', b'"format":2'), "has format 2"),
        (lambda text: b"step,loss\n1,0.5\n", "is not a SyncGuard journal"),
        (lambda text: b"", "is not a SyncGuard journal"),
        (lambda text: text.decode().encode("utf-16"), "it is not UTF-8"),
        (lambda text: text.replace(b'"step":2,', b'"step":"2",'), "is damaged at line"),
        (lambda text: text + bytes(65 << 20), "too large for a journal"),
        (lambda text: text.partition(b"\n")[0], "no step in common"),
    ],
)
def test_bad_journal_gets_a_clear_error(change, message, capsys):
    plain_run("a", 4), shutil.copytree("a", "b"), spoil(change)
    assert main(["compare", "a", "b"]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n", lambda text: text[:-9]],
    ids=["saved on Windows", "cut off by a kill"],
)
def test_journal_as_users_have_it_is_read(change, compared):
    plain_run("a", 4), shutil.copytree("a", "b"), spoil(change)
    assert compared()["agree_through"] >= 2


def test_folder_with_no_journal_says_so(capsys):
    with syncguard.Guard(dirpath="a") as guard:
        guard.wrap(abs)(1)
    for arguments, message in ((["a", "a"], "holds no journal"), (["x", "a"], "does not exist")):
        assert main(["compare", *arguments]) == 2 and message in capsys.readouterr().err


def test_folder_above_the_runs_names_theirs(capsys):
    shutil.copytree(Path(__file__).parent / "format1" / "a", "logs/version_0/syncguard")
    assert main(["compare", "logs", "logs"]) == 2
    assert "Try logs/version_0/syncguard." in capsys.readouterr().err


def test_journal_of_format_1_still_opens(compared):
    stored = Path(__file__).parent / "format1"
    assert parting(compared(str(stored / "a"), str(stored / "b"))) == PARTINGS["draw"]
