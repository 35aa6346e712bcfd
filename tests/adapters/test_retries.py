"""A bad label under mixed precision, in Hugging Face's Trainer, Accelerate and Fabric."""

import re
from pathlib import Path

import pytest
import torch

import syncguard
import transformers_syncguard
from syncguard.detectors.crashes import messages
from syncguard.retry import capsule, launcher, saved_batch
from syncguard.retry.saved_batch import StepRecord
from syncguard.retry.subject import Subject
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.recent import samples
from syncguard.runtime.recent.weight_backup import WeightBackup
from syncguard.state.snapshot import graph_from
from tests.cases import bert
from tests.harness import bugs
from tests.processes import in_crashing_process, in_new_process
from tests.retries import forked_retries  # noqa: F401
from tests.variants import each, full

HOSTS = {
    bert.under_the_trainer: transformers_syncguard.SyncGuard,
    bert.under_accelerate: syncguard.Guard,
    bert.under_fabric: syncguard.Guard,
}


def assert_explained(finding):
    assert finding.message == "Label 3 is out of range for nll_loss (valid: 0 to 2).", finding
    assert re.fullmatch(r"batch\['labels'\]\[\d\]", finding.evidence["batch_place"])
    assert finding.evidence["dataset_indices"] == [bert.BAD]
    line = finding.sites[0].library or finding.sites[0]
    assert line.file.endswith("modeling_bert.py") and "loss" in line.source, finding


class Keeper(StepObserver):
    """On the CPU a bad label raises at once, and is no crash. This keeps what a retry needs."""

    name = "keeper"

    def before_step(self, loop, step, batch):
        self.step, self.batch = step, saved_batch.plain(batch)
        self.samples = samples.tracker._holding(samples._ends(batch))


def failed_on_the_cpu(host):
    guard, keeper = HOSTS[host](), Keeper()
    monitor = guard._monitor
    detectors = [keeper, *monitor._make_detectors()]
    monitor._make_detectors = lambda: detectors
    monitor.forget_model()
    with pytest.raises(IndexError):
        host(guard, "cpu", bert.Sentences(bert.LABELS))
    adapter = keeper.step.adapter
    contents = capsule.Contents(adapter.standalone_step(keeper.step), keeper.batch)
    path = capsule.write(Path(), contents, WeightBackup(), graph_from(adapter.roots()).layers)
    return path, Subject(StepRecord(8, "train", 7, 7), keeper.batch, keeper.samples)


@pytest.mark.parametrize(
    ("host", "cold"), [(host, host is bert.under_the_trainer) for host in HOSTS]
)
def test_step_is_rebuilt(host, cold):
    path, subject = in_new_process(failed_on_the_cpu, host)
    assert_explained(messages.crash_finding(subject, None, launcher.run(path, None, 120)))


def crashed(host, options):
    guard = HOSTS[host](**options)
    with pytest.raises(RuntimeError):
        host(guard, "cuda", bert.Sentences(bert.LABELS))
    return bugs(guard.report)


@pytest.mark.gpu
@pytest.mark.stalls
@each("host", HOSTS, quick=[bert.under_the_trainer])
@pytest.mark.parametrize(
    "options", [{"retry_timeout_s": None}, full({}), full({"breadcrumbs": False})], ids=str
)
def test_bad_label_names_its_line_and_sample(host, options):
    (finding,) = in_crashing_process(crashed, host, options)
    assert_explained(finding)


def indices_after_a_move(host):
    """The meta device stands for any that is not the loader's."""
    from accelerate.data_loader import DataLoaderShard
    from lightning.fabric.wrappers import _FabricDataLoader

    data, device = torch.utils.data.TensorDataset(torch.arange(12)), torch.device("meta")
    loader = (
        DataLoaderShard(data, device, batch_size=4)
        if host is bert.under_accelerate
        else _FabricDataLoader(torch.utils.data.DataLoader(data, 4), device)
    )
    samples.tracker.join(host)
    fetched = list(loader)
    assert fetched[0][0].is_meta
    return [(list(each.indices), each.is_in_order) for each in map(samples.tracker.claim, fetched)]


@pytest.mark.parametrize("host", [bert.under_accelerate, bert.under_fabric])
def test_samples_follow_a_batch_to_its_device(host):
    expected = [(list(range(start, start + 4)), True) for start in (0, 4, 8)]
    assert in_new_process(indices_after_a_move, host) == expected
