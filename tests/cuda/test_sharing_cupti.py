"""Profilers can start beside the recorder, and its callback leaves the driver alone."""

import contextlib
import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

import syncguard
from syncguard.base import torch_private, triton_private
from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.profilers import ProfilerHooks
from syncguard.cuda.recorder import Wish, recorder
from tests import releases
from tests.harness import bugs
from tests.processes import in_new_process


class Listener:
    def __init__(self):
        self.calls = []

    def give_way(self, to_proton):
        self.calls.append(f"give way{' to Proton' * to_proton}")

    def take_back(self, is_torn_down):
        self.calls.append("take back")


def test_cupti_is_given_up_before_any_backend_of_torchs_profiler_prepares():
    class Noting(torch.profiler.profile):
        def prepare_trace(self):
            listener.calls.append("prepare")
            super().prepare_trace()

    listener, profile = Listener(), Noting()
    before = list(sys.meta_path), getattr(*torch_private.PROFILER_STARTS)
    with contextlib.closing(ProfilerHooks(listener)), profile:
        torch.ones(2).sum()
    assert listener.calls == ["give way", "prepare", "give way", "take back"]
    assert (sys.meta_path, getattr(*torch_private.PROFILER_STARTS)) == before


def calls_around_proton():
    with contextlib.closing(ProfilerHooks(listener := Listener())):
        import triton.profiler as proton

        with contextlib.suppress(TypeError):  # with no arguments, it starts nothing
            triton_private.proton_library().start()
        proton.finalize()
    return listener.calls


def test_proton_is_noticed_when_it_is_imported_inside_a_loop():
    pytest.importorskip("triton")
    assert in_new_process(calls_around_proton) == ["give way to Proton", "take back"]


def folder_that_proton_reads():
    triton_private.have_proton_load(__file__)
    import triton.profiler

    folders = [getattr(triton.knobs.proton, each, "") for each in ("cupti_dir", "cupti_lib_dir")]
    return [Path(each, "libcupti.so").resolve() for each in folders if each]


def test_proton_is_given_the_guards_copy_of_cupti():
    pytest.importorskip("triton", "3.4")
    assert in_new_process(folder_that_proton_reads) == [Path(__file__).resolve()]


def profiled_after_a_loop():
    batch = torch.ones(8, 64, device="cuda")
    with syncguard.Guard() as guard:
        step = guard.wrap(torch.sum)
        for _ in range(4):
            step(batch)
    import triton.profiler as proton

    proton.start("profile")
    batch.sum()
    proton.finalize()
    return Path("profile.hatchet").read_text()


@pytest.mark.gpu
def test_proton_starts_after_a_guarded_loop():
    pytest.importorskip("triton")
    assert "reduce_kernel" in in_new_process(profiled_after_a_loop)


def profiled_by_proton():
    model, batch = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
    with syncguard.Guard() as guard:
        step = guard.wrap(lambda batch: model(batch).sum().detach())
        for number in range(18):
            if number == 12:
                import triton.profiler as proton

                proton.start("profile")
            step(batch)
            if number == 14:
                proton.finalize()
    kernels = json.loads(Path("profile.hatchet").read_text())[0]["children"]
    return guard.report, [each["frame"]["name"] for each in kernels]


@pytest.mark.gpu
def test_proton_profiles_a_guarded_loop():
    pytest.importorskip("triton")
    report, kernels = in_new_process(profiled_by_proton)
    assert any("reduce_kernel" in name for name in kernels), kernels
    assert report.checks >= 3 and not bugs(report) and not report._coverage.stood_down


def launches_that_the_bindings_see(imported_at):
    """The step imports NVIDIA's bindings, which a checked step does first in a replay."""
    releases.use("cupti_python", "13.0.1")
    model, batch = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
    launches = []

    def step(batch, number):
        if number == imported_at:
            importlib.import_module("cupti")
        return model(batch).sum().detach()

    with syncguard.Guard(every_n_steps=5) as guard:
        guarded = guard.wrap(step)
        for number in range(24):
            guarded(batch, number)
            if number == 5:
                from cupti import cupti

                handle = cupti.subscribe(lambda *call: launches.append(call[2]), None)
                cupti.enable_domain(1, handle, cupti.CallbackDomain.DRIVER_API)
                batch.sum()
                cupti.unsubscribe(handle)
    return guard.report, launches


@pytest.mark.gpu
@pytest.mark.parametrize("imported_at", [3, 4, 5])
def test_cuptis_own_bindings_subscribe_in_a_guarded_loop(imported_at):
    if not torch.version.cuda.startswith("13."):
        pytest.skip("this release of the bindings needs CUDA 13")
    report, launches = in_new_process(launches_that_the_bindings_see, imported_at)
    assert launches and report.checks >= 3
    assert not bugs(report) and not report._coverage.stood_down


@pytest.mark.gpu
def test_callback_asks_the_driver_nothing_in_an_iteration_that_repeats():
    source, target = torch.ones(1024).pin_memory(), torch.ones(1024, device="cuda")
    side = torch.cuda.Stream()
    recorder.want(user := object(), Wish.RECORDING)
    try:
        marks = [recorder.mark(Kind.STEP_END, 0, 0)]
        for _ in range(3):
            with torch.cuda.stream(side):
                target.copy_(source, non_blocking=True).mul_(2)
            marks.append(recorder.mark(Kind.STEP_END, 0, 0))
    finally:
        recorder.leave(user)
    assert marks[0].questions < marks[2].questions == marks[3].questions
    assert marks[2].calls < marks[3].calls
