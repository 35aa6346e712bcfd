"""Recordings of real iterations, on a GPU and with default options."""

import functools
import importlib.metadata
import itertools
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import profile, schedule

import syncguard
from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.recorder import recorder
from syncguard.detectors.recordings.stretches import OPENING
from syncguard.reporting.console import render_findings
from tests.cases import healthy, outside_the_step, reported
from tests.cases.base import Case
from tests.cases.collectives import local
from tests.harness import (
    GUARDS,
    bugs,
    crash_recorder,
    digest,
    lines_of,
    marked_lines,
    seed,
    step_for,
)
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.variants import each_case, full

pytestmark = pytest.mark.gpu
HEALTHY_STEPS = 2 * OPENING


def watched(program, fixed):
    """The guard's report, and a digest of the result."""
    guards = []

    def guard_for(framework):
        guards.append(GUARDS[framework]())
        return guards[0]

    seed()
    result = digest(program(guard_for, fixed))
    assert not guards[0].report._coverage.stood_down
    return guards[0].report, result


def unguarded(program, fixed):
    seed()
    return digest(program(lambda framework: None, fixed))


def count_watched(report):
    return sum(report._coverage.watched.values())


def assert_located(program, report):
    assert [each.kind for each in bugs(report)] == [program.kind], report
    assert marked_lines(program) <= lines_of(bugs(report)[0]), report
    assert bugs(report)[0].fix


@each_case(outside_the_step.CASES)
def test_race_outside_the_step_is_located(kind):
    assert_located(kind, watched(kind, fixed=False)[0])


@each_case(outside_the_step.CASES)
def test_its_twin_is_watched_silent_and_unchanged(kind):
    report, result = watched(kind, fixed=True)
    assert not bugs(report) and report.cuda_checked and count_watched(report) >= 12, report
    assert result == unguarded(kind, fixed=True)


QUICK_IN_LIBRARIES = set(reported.IN_LIBRARIES) - {
    reported.trl_offloads_from_a_side_stream,
    reported.torchtune_offloads_activations,
}


@each_case(reported.IN_LIBRARIES, QUICK_IN_LIBRARIES - {reported.trl_offloads_activations})
def test_reported_race_is_found(kind):
    if kind is reported.transformers_offloads_its_cache and transformers_has_the_fix():
        pytest.skip("this transformers has the fix")
    report, _ = in_new_process(watched, kind, False)
    assert kind.kind in {each.kind for each in bugs(report)}, report
    assert f"/{reported.FILES_AT_FAULT[kind]}:" in render_findings(bugs(report)), report


def transformers_has_the_fix():
    return Version(importlib.metadata.version("transformers")) >= Version("5.27.1")


@pytest.mark.parametrize(
    "kind",
    [  # a fixed release cannot fault
        pytest.param(kind, marks=() if kind in QUICK_IN_LIBRARIES else pytest.mark.full)
        for kind in reported.IN_LIBRARIES
    ],
)
def test_fixed_release_is_silent(kind):
    report, _ = in_new_process(watched, kind, True)
    assert not bugs(report) and report.checks and count_watched(report), report


def lucky_reader(guard_for, fixed):
    """The host reads a download that it never waited for, but only after a pause."""

    def step(batch):
        total = batch.cuda(non_blocking=True).sum().to("cpu", non_blocking=not fixed)
        time.sleep(0.002)
        totals.append(total.item())

    totals, batches = [], torch.arange(24.0).view(12, 2).pin_memory()
    outside_the_step.engine_for(step, guard_for("ignite")).run(batches)
    return totals


def lucky_average(guard_for, fixed):
    """A pause after each update lets the GPU finish it before the average is taken."""
    with register_optimizer_step_post_hook(lambda *_: time.sleep(0.002)):
        return outside_the_step.average_in_a_callback(guard_for, fixed)


@pytest.mark.alone
@each_case([lucky_reader, lucky_average])
def test_guard_sets_off_no_latent_race(kind):
    right, (report, result) = unguarded(kind, fixed=True), watched(kind, fixed=False)
    assert unguarded(kind, fixed=False) == right, "the race shows with no guard too"
    assert result == right and bugs(report), report


@pytest.mark.alone
@pytest.mark.parametrize(("fixed", "at"), [(False, 50), full(True, 50), full(False, 300)])
def test_race_on_a_rare_path_is_caught_on_its_step(fixed, at):
    report, _ = watched(functools.partial(outside_the_step.rare_path, at=at), fixed)
    assert count_watched(report) == report._coverage.steps
    assert [each.step for each in bugs(report)] == ([] if fixed else [at])
    if not fixed:
        assert_located(outside_the_step.rare_path, report)


@pytest.mark.alone
@pytest.mark.parametrize("syncs_between", [False, True])
def test_many_small_kernels_are_free_to_watch_only_behind_a_long_one(syncs_between):
    total = torch.zeros((), device="cuda")

    def step(batch):
        torch.cuda._sleep(60_000_000)
        if syncs_between:
            total.item()
        for _ in range(500):
            total.add_(batch)
        return total.item()

    with syncguard.Guard(every_n_steps=1000) as guard:
        step = guard.wrap(step)
        for _ in range(2 * OPENING):
            step(1)
    assert count_watched(guard.report) == (OPENING if syncs_between else 2 * OPENING)


def test_end_of_the_breadcrumbs_is_no_new_pattern():
    table = torch.nn.Embedding(8, 8).cuda()
    rows, patterns = torch.arange(8, device="cuda"), []
    with syncguard.Guard(every_n_steps=1000) as guard:
        step = guard.wrap(lambda: table(rows)[rows].sum().backward())
        for number in range(14):
            if number == 10:
                crash_recorder(guard).breadcrumbs.close()
            step()
            patterns.append(recorder.mark(Kind.CHECK, 0, 0).new_patterns)
        assert recorder.is_on
    assert patterns[0] < patterns[9] == patterns[-1]


def fsdp1_and_its_twin():
    return [watched(outside_the_step.under_fsdp1, fixed)[0] for fixed in (False, True)]


@pytest.mark.nccl
def test_race_under_fsdp1_is_located():
    for report, twin in on_ranks(2, fsdp1_and_its_twin, backend="nccl"):
        assert_located(outside_the_step.under_fsdp1, report)
        assert not report.checks and not bugs(twin) and count_watched(twin) == 12, twin


def train(job, guard, steps=HEALTHY_STEPS):
    seed()
    torch.backends.cudnn.deterministic = True
    step, batches, tensors = job()
    with guard or torch.enable_grad():
        step = guard.wrap(step) if guard else step
        for batch in itertools.islice(itertools.cycle(batches), steps):
            step(batch)
    torch.cuda.synchronize()
    return digest([local(each) for each in tensors])


def assert_healthy(job, is_deterministic=True):
    """With default options, and with the whole budget, which has every step watched."""
    plain = train(job, None) if is_deterministic else None
    for options, fewest_watched in (({}, OPENING), ({"budget": 1.0}, HEALTHY_STEPS)):
        result = train(job, guard := syncguard.Guard(**options))
        report = guard.report
        assert not bugs(report) and not report._coverage.stood_down, report
        assert count_watched(report) >= fewest_watched, report
        assert report.checks and plain in (None, result), report


@each_case(healthy.IS_DETERMINISTIC, set(healthy.IS_DETERMINISTIC) - {healthy.faster_rcnn})
def test_healthy_job_gives_no_alarm(kind):
    pytest.importorskip("timm")
    in_new_process(assert_healthy, kind, healthy.IS_DETERMINISTIC[kind])


@pytest.mark.nccl
@each_case(healthy.ON_RANKS, quick=[healthy.recomputed_and_sharded])
def test_healthy_ranks_give_no_alarm(kind):
    on_ranks(2, assert_healthy, kind, backend="nccl")
    assert not dist.is_initialized()


def test_ddp_over_gloo_gives_no_alarm():
    on_ranks(2, assert_healthy, healthy.ddp)


def profiled(is_guarded):
    """The CUDA events of two profiles taken mid-run, and how many steps were watched after each."""
    case, guard, events, resumed = Case(), syncguard.Guard(), [], []
    step, batches = step_for(case), case.batches(32)
    step = guard.wrap(step) if is_guarded else step

    def run(steps, after=lambda: None):
        for batch in itertools.islice(batches, steps):
            step(batch)
            torch.cuda.synchronize()  # or work from before a profile may fall into it
            after()

    with guard:
        run(11)
        for _ in range(2):
            with profile(schedule=schedule(wait=0, warmup=1, active=2, repeat=1)) as profiler:
                run(3, profiler.step)
            events.append(
                Counter(e.name for e in profiler.events() if e.device_type.name == "CUDA")
            )
            before = count_watched(guard.report)
            run(3)
            resumed.append(count_watched(guard.report) - before)
    return events, resumed


def test_profile_is_unchanged_and_watching_resumes():
    events, resumed = in_new_process(profiled, True)
    assert all(events) and events == in_new_process(profiled, False)[0]
    assert resumed == [3, 3]


def test_memory_history_is_the_programs_when_it_wants_it():
    case = Case()
    with syncguard.Guard() as guard:
        step, batches = guard.wrap(step_for(case)), case.batches(8)
        for batch in itertools.islice(batches, 4):
            step(batch)
        assert recorder.is_on
        torch.cuda.memory._record_memory_history(stacks="python")
        assert not any(torch.cuda.memory._snapshot()["device_traces"])
        step(next(batches))
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    assert any(each.get("frames") for each in trace) and not recorder.is_on
