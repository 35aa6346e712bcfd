import gc
import itertools

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import syncguard
from syncguard.base.patching import no_collections
from tests.cases import loaders, more_loaders
from tests.cases.base import CLASSES, WIDTH, Case
from tests.expectations import assert_found, quick_under_ignite, quick_under_lightning
from tests.harness import (
    FRAMEWORKS,
    GUARDS,
    assert_silent,
    bugs,
    digest,
    guarded,
    run,
    seed,
    until_found,
)
from tests.variants import crossed, each, each_case, full

pytestmark = pytest.mark.gpu
ALL = [*loaders.CASES, *more_loaders.CASES]


def assert_bug_is_found(kind, report):
    finding = assert_found(kind, report, located=kind.kind == "early-host-write")
    assert finding.kind == "early-host-write" or finding.evidence["field"].startswith("batch")
    assert any("loaders.py" in site.file for site in finding.sites), report


@crossed(kind=ALL, framework=FRAMEWORKS)
@each("train", [True, False], quick=[True])
def test_loader_bug_is_found(kind, framework, train):
    assert_bug_is_found(kind, until_found(framework, kind(), False, train))


@each_case(loaders.CASES, quick=loaders.CASES[:3])
@quick_under_ignite
def test_loader_bug_is_found_every_time_in_evaluation(kind, framework):
    for _ in range(5):
        assert_bug_is_found(kind, until_found(framework, kind(), True, train=False))


@pytest.mark.parametrize("every_n_steps", [2, 3, 5])
def test_host_write_is_located_wherever_a_check_falls(every_n_steps):
    kind = more_loaders.ModuleEditsPinnedBufferNextStep
    assert_found(kind, guarded("ignite", kind(), every_n_steps=every_n_steps), located=True)


@crossed(kind=[*ALL, *more_loaders.CORRECT], framework=FRAMEWORKS[::-1])
def test_fixed_twin_is_silent_and_unchanged(kind, framework):
    weights = []
    for guard in (None, GUARDS[framework](every_n_steps=4)):
        seed()
        case = kind(fixed=True)
        report = run(framework, case, guard)
        weights.append(digest(case.state_dict()))
    assert_silent(report)
    assert not report._coverage.stood_down
    assert weights[0] == weights[1]


@crossed(
    kind=[loaders.LoaderReusesDeviceBuffer, loaders.RingReleasedTooEarly],
    framework=FRAMEWORKS,
    train=[True, False],
)
def test_a_sync_at_the_end_of_the_step_makes_reuse_correct(kind, framework, train):
    assert_silent(guarded(framework, kind(), train=train, ends_with_item=True))


def wrong_batches(kind, framework, guard):
    """The steps whose inputs, as the GPU saw them, are not the fixed twin's."""
    seen = []
    for fixed in (True, False):
        case, sums = kind(fixed=fixed), []

        def note(module, args, sums=sums):
            if not syncguard.is_replaying():
                sums.append(args[0].double().sum())

        case.trunk.register_forward_pre_hook(note)
        run(framework, case, None if fixed else guard)
        seen.append([each.item() for each in sums])
    return {step for step, pair in enumerate(zip(*seen, strict=True)) if pair[0] != pair[1]}


@pytest.mark.alone
@crossed(
    kind=[
        full(kind) if turn % 2 or kind is loaders.ProcessReusesSharedBuffer else kind
        for turn, kind in enumerate(ALL)
        if kind.device == "cuda"
    ],
    framework=FRAMEWORKS,
)
def test_guard_gives_no_real_step_a_wrong_batch(kind, framework):
    guard = GUARDS[framework](every_n_steps=4)
    with_guard = wrong_batches(kind, framework, guard)
    assert bugs(guard.report)
    assert not with_guard or with_guard <= wrong_batches(kind, framework, None)


def count_call(case, _):
    next(case.numbers)


def cannot_be_replayed(kind, **options):
    case = kind(**options)
    case.numbers = itertools.count()
    case.register_forward_pre_hook(count_call)
    return case


@each_case([*loaders.CASES[:3], more_loaders.LoaderRefillsPinnedBuffer])
def test_loader_is_watched_even_if_the_step_cannot_be_replayed(kind):
    report = guarded("ignite", cannot_be_replayed(kind))
    assert not report.checks and [each.kind for each in bugs(report)] == [kind.kind]
    assert not bugs(guarded("ignite", cannot_be_replayed(kind, fixed=True)))


def test_step_that_cannot_be_replayed_gets_no_false_alarm():
    assert not bugs(guarded("ignite", cannot_be_replayed(more_loaders.StepWaitsForTheLoader)))
    case = cannot_be_replayed(loaders.LoaderReusesDeviceBuffer)
    assert not bugs(guarded("ignite", case, ends_with_item=True))


def dataset(*shape, dtype=torch.float32):
    inputs = torch.randn(24 * 64, *shape).mul(50).to(dtype)
    return TensorDataset(inputs, torch.randint(CLASSES, (24 * 64,)))


@quick_under_lightning
def test_data_loader_with_workers_and_pinning_is_silent(framework):
    loader = DataLoader(dataset(WIDTH), batch_size=64, num_workers=2, pin_memory=True)
    assert_silent(guarded(framework, Case(), loader=loader))


def test_forked_worker_survives_garbage_that_holds_cuda_objects():
    guarded("ignite", Case(), steps=4)
    with no_collections():
        garbage = [torch.cuda.current_stream().record_event()]
        garbage.append(garbage)
        del garbage
        loader = DataLoader([1], num_workers=1, worker_init_fn=lambda _: gc.collect())
        assert len(list(loader)) == 1


class Flattening(Case):
    def forward(self, batch):
        return super().forward((batch[0].flatten(1)[:, :WIDTH], batch[1]))


@pytest.mark.stalls  # an old release has a race that reaches the labels
@quick_under_ignite
@pytest.mark.full
def test_timm_prefetch_loader_is_silent(framework):
    timm = pytest.importorskip("timm.data.loader")
    images = DataLoader(dataset(3, 32, 32, dtype=torch.uint8), batch_size=64, pin_memory=True)
    loader = timm.PrefetchLoader(images, device=torch.device("cuda"))
    report = guarded(framework, Flattening(), loader=loader, ends_with_item=True)
    assert_silent(report)
    assert report._coverage.watched
