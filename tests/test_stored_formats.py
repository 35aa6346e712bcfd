"""What both releases of version 0.1.0 stored still opens. They wrote the samples in format1/.

Findings and summaries are in reporting/test_files.py, checkpoint state in
adapters/test_lightning.py, and the saved batch in detectors/test_retry.py.
"""

import copy
import dataclasses
import gzip
import inspect
import io
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Engine
from torch.utils.data import DataLoader

import ignite_syncguard
import lightning_syncguard
import syncguard
import transformers_syncguard
from syncguard.cli import main
from syncguard.detectors.crashes.ring_buffer import Ring
from syncguard.findings import LibraryLine
from syncguard.retry import capsule
from syncguard.retry.saved_batch import StepRecord
from syncguard.runtime.recent.weight_backup import WeightBackup

FORMAT_1 = Path(__file__).parent / "format1"

# A capsule opens only under the Python and torch that wrote it, so its names stand in for a sample.
# Each function comes with the number of arguments that the pickle calls it with.
FUNCTIONS = {
    "syncguard.retry.reducers:Missing": 1,
    "syncguard.retry.large_data:zero_tensor": 2,
    "syncguard.retry.large_data:_mapped_array": 7,
    "syncguard.retry.large_data:_mapped_tensor": 5,
    "syncguard.detectors.crashes.retry.frameworks:_accelerator": 2,
    "syncguard.detectors.crashes.retry.frameworks:_accelerators_state": 1,
    "syncguard.detectors.crashes.retry.frameworks:_fabric": 2,
    "syncguard.detectors.crashes.retry.frameworks:_process_state": 0,
    "syncguard.detectors.crashes.retry.frameworks:_strategy": 2,
    "syncguard.detectors.crashes.retry.reducers:leaf": 3,
    "syncguard.crashes.stand_ins:Absorber": 0,
    "syncguard.crashes.stand_ins:_blank": 1,
    "syncguard.crashes.stand_ins:_dereferenced": 1,
    "syncguard.crashes.stand_ins:_device": 0,
    "syncguard.crashes.stand_ins:_engine": 2,
    "syncguard.crashes.stand_ins:_fill": 2,
    "syncguard.crashes.stand_ins:_generator": 1,
    "syncguard.crashes.stand_ins:_on_gpu": 1,
    "syncguard.crashes.stand_ins:_triton_kernel": 1,
    "syncguard.crashes.stand_ins:compiled": 1,
    "syncguard.crashes.stand_ins:same": 1,
    "syncguard.crashes.stand_ins:tensor": 5,
    "syncguard.replaying:is_replaying": 0,
    "syncguard.torch_private:_custom_op": 4,
    "ignite_syncguard.runner:_run_at": 4,
}
DATACLASSES = {
    "syncguard.crashes.capsule:Contents": "run batch generators attributes trains autocast",
    "syncguard.detectors.crashes.retry.capsule:Contents": (
        "run batch generators attributes trains autocast traces"
    ),
    "syncguard.guard:Call": "function positional keywords",
    "lightning_syncguard.recipe:Recipe": (
        "package module optimizers schedulers precision progress loop hook rest fetches"
    ),
}
CLASSES = [
    "ignite_syncguard.runner:SyncGuardEvents",
    "syncguard.steps:Runner",
    "syncguard.steps:Step",
]


def resolved(name):
    return capsule.Unpickler(io.BytesIO()).find_class(*name.split(":"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_in_a_capsule_takes_the_stored_arguments(name):
    inspect.signature(resolved(name)).bind(*range(FUNCTIONS[name]))


@pytest.mark.parametrize("name", DATACLASSES)
def test_dataclass_in_a_capsule_has_the_stored_fields(name):
    kind, stored = resolved(name), {*DATACLASSES[name].split()}
    fields = {each.name for each in dataclasses.fields(kind)}
    assert stored <= fields and all(hasattr(kind, later) for later in fields - stored)


@pytest.mark.parametrize("name", CLASSES)
def test_class_in_a_capsule_resolves(name):
    assert isinstance(resolved(name), type)


def test_capsule_with_the_stored_names_runs(capsys):
    """Written by hand in pickle's text protocol, as Contents(Call(_run_at, 4, ()), arguments)."""
    Path("job.py").write_text(
        "import torch\n"
        "def step(engine, batch):\n"
        "    return torch.nn.Embedding(3, 2)(torch.tensor(batch))\n"
    )
    Path("other/lightning_syncguard").mkdir(parents=True)
    Path("other/ignite_syncguard.py").write_text("raise ImportError('another installation')")
    body = (
        b"csyncguard.crashes.capsule\nContents\n("
        b"ccloudpickle.cloudpickle\nsubimport\n(Vsyncguard.device\ntR0"
        b"csyncguard.guard\nCall\n(cignite_syncguard.runner\n_run_at\nI4\n(ttR"
        b"(cjob\nstep\ncsyncguard.crashes.stand_ins\nAbsorber\n(tRI7\n(I1\nI8\nlt"
        b"tR."
    )
    path = capsule.write(Path(), capsule.Contents(print, None), WeightBackup())
    header = capsule.read_header(path) | {"path": [os.path.abspath("other"), os.getcwd()]}
    del header["modules"]
    path.write_bytes(json.dumps(header).encode() + b"\n" + pickle.dumps({}) + body)
    assert main(["replay", "."]) == 1
    printed = capsys.readouterr().out
    assert "Index 8 is out of range" in printed and "job.py:3" in printed


def test_ring_names_its_bad_value():
    ring = Ring(gzip.decompress((FORMAT_1 / "ring.gz").read_bytes()))
    step, crumb = ring.culprit()
    assert (ring.finished, ring.started, ring.provoking) == (1, 2, True)
    assert step == StepRecord(2, "validate", 40, 7)
    assert (crumb.operator, crumb.low, crumb.high, crumb.bad_value) == ("embedding", 0, 9, 12)
    assert crumb.stack == (syncguard.Frame("train.py", 12, "step"),)
    assert crumb.source == "table(ids)"


def test_positions_name_the_rank_that_was_in_another_collective(capsys):
    assert main(["report", str(FORMAT_1)]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"rank 1 +barrier +train.py:40", printed), printed
    assert re.search(r"rank 0 +all_reduce of 4 x float +train.py:10", printed), printed


class Model(pl.LightningModule):
    def test_step(self, batch, batch_idx):
        return batch + 1


def two_plain_steps(guard):
    with guard:
        step = guard.wrap(lambda batch: batch + 1)
        for batch in torch.ones(2, 1):
            step(batch)


def two_ignite_steps(guard):
    engine = Engine(lambda engine, batch: batch + 1)
    guard.attach(engine)
    engine.run(list(torch.ones(2, 1)))


def two_lightning_steps(guard):
    trainer = pl.Trainer(accelerator="cpu", logger=False, callbacks=[guard])
    trainer.test(Model(), DataLoader([1.0, 2.0]))


def stored_guard(sample, name):
    return pickle.loads((FORMAT_1 / sample).read_bytes())[name]


@pytest.mark.parametrize("sample", ["guards.pkl", "guards-later.pkl"])
@pytest.mark.parametrize(
    ("name", "kind", "run"),
    [
        ("plain", syncguard.Guard, two_plain_steps),
        ("ignite", ignite_syncguard.SyncGuard, two_ignite_steps),
        ("lightning", lightning_syncguard.SyncGuard, two_lightning_steps),
    ],
)
def test_pickled_guard_keeps_its_options_and_report_and_works(sample, name, kind, run):
    """Each was resumed from 10 checks and 2 findings, and then had 3 checks and 1 finding."""
    guard = stored_guard(sample, name)
    assert type(guard) is kind
    assert guard._monitor.options == dataclasses.replace(
        kind()._monitor.options,
        every_n_steps=1,
        budget=0.5,
        on_finding="stop",
        ignore=["host-sync:vendor/*"],
        hang_timeout_s=None,
    )
    assert guard.report.checks == 3
    run(guard)
    torch.save(guard, "again.pt")
    for each in (guard, torch.load("again.pt", weights_only=False)):
        assert each.report.checks == 5 and "disabled" not in str(each.report)
        assert [finding.message for finding in each.report.findings] == ["A stored race."]
        state = each.state_dict()
        assert (state["checks"], state["findings"]) == (15, 3)
        assert state["noise"]["earlier"] == {"output": 0.25}
    assert list(Path("syncguard_logs").glob("summary-*.json"))


def test_pickled_guard_keeps_whole_findings_its_projects_rules_and_the_users_attributes():
    """Its pyproject.toml ignored hangs, and one had been ignored."""
    guard = stored_guard("guards-later.pkl", "transformers")
    assert type(guard) is transformers_syncguard.SyncGuard
    for each in (guard, copy.deepcopy(guard)):
        (finding,) = each.report.findings
        (site,) = finding.sites
        assert (site.layer, site.stack) == ("head", (syncguard.Frame("train.py", 12, "step"),))
        assert site.library == LibraryLine(
            "vendor/ops.py", 7, "run", "return a @ b", "vendor", "1.2"
        )
        assert finding.evidence == {"values": ["loss"], "delay_ms": 10.0} and each.label == "mine"
        hang = syncguard.Finding(kind="hang", message="", fix="")
        assert not each._monitor.publisher.reporter.publish([hang], 0)
        assert re.search(
            r"ignored +2 findings\n +unused rules +host-sync:vendor/\*\n", str(each.report)
        )


def test_pickled_guard_loads_where_syncguard_is_not_yet_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['plain'].report.checks)"
    stored = (FORMAT_1 / "guards.pkl").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", script], input=stored)
    assert printed.split() == [b"3"]


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        (syncguard.Guard, two_plain_steps),
        (ignite_syncguard.SyncGuard, two_ignite_steps),
        (lightning_syncguard.SyncGuard, two_lightning_steps),
    ],
)
def test_new_pickle_names_no_class_but_the_guards(kind, run):
    run(guard := kind(every_n_steps=1))
    torch.save(guard, "guard.pt")
    with torch.serialization.safe_globals([kind]):
        loaded = torch.load("guard.pt", weights_only=True)
    assert (loaded.report, loaded.state_dict()) == (guard.report, guard.state_dict())
    assert loaded.report.checks == 2


def test_pickled_guard_of_a_newer_format_is_refused():
    state = syncguard.Guard().__getstate__()
    state["_syncguard_record"]["format"] = 2
    with pytest.raises(ValueError, match=r"has format 2.*Upgrade syncguard"):
        syncguard.Guard().__setstate__(state)


def test_copy_of_a_guard_watches_the_copy_of_its_model():
    model = torch.nn.Linear(1, 1)
    model.guard = syncguard.Guard(watch=[model])
    copied = copy.deepcopy(model)
    assert copied.guard._monitor.options.watch == (copied,)
