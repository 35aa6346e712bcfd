"""State that no attribute shows: TorchScript's warm-up, and a running profiler."""

import cProfile
import pstats

import pytest
import torch
from torch.profiler import profile, schedule

import syncguard
from tests.harness import DEVICES, digest, seed
from tests.processes import in_new_process

each_device = pytest.mark.parametrize("device", DEVICES)


def gelu(values: torch.Tensor, scale: float = 0.5):
    return values * scale * (1 + torch.tanh(0.79788456 * values * (1 + 0.044715 * values * values)))


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.sizes = torch.nn.Linear(256, 256), 0, [0]
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, values):
        self.calls += 1
        self.sizes.append(self.calls)
        self.mean = 0.9 * self.mean + 0.1 * values.mean()
        return gelu(self.linear(values - self.mean), scale=1 / len(self.sizes))


def scripted_job(device, guarded):
    seed()
    model, activation = torch.jit.script(Running().to(device)), torch.jit.script(gelu)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        activation(model(batch.to(device))).square().mean().backward()
        optimizer.step()

    with syncguard.Guard(every_n_steps=1) as guard:
        run = guard.wrap(step) if guarded else step
        for rows in (64, 64, 64, 32, 32, 32):  # a new shape warms up again
            run(torch.randn(rows, 256))
    return digest((model.state_dict(), model.calls, model.sizes)), guard.report.checks


@each_device
def test_scripted_code_warms_up_as_it_would_have(device):
    expected, _ = in_new_process(scripted_job, device, False)
    assert in_new_process(scripted_job, device, True) == (expected, 6)


def scaled(values, by: float, shape: list[int]):
    return values.view(shape) * (by + 0.5)


@pytest.mark.parametrize("shape", [[2, 4], (2, 4), torch.Size([2, 4])])
def test_scripted_function_gets_its_arguments_converted(shape):
    scripted = torch.jit.script(scaled)
    report = syncguard.check(lambda values: scripted(values, 2, shape=shape), torch.ones(8))
    assert report.checks == 1, report.skipped


def forking(values, others: list[torch.Tensor]):
    return torch.jit.wait(torch.jit.fork(gelu, values)) + len(others)


def checks_of_a_forking_step():
    scripted, weight = torch.jit.script(forking), torch.ones(8, requires_grad=True)
    return syncguard.check(lambda values: scripted(values * weight, []), torch.ones(8)).checks


def test_scripted_function_that_forks_is_replayed():
    assert in_new_process(checks_of_a_forking_step) == 1


def test_replay_leaves_a_scripted_modules_autocast_on():
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()))
    step, batch = torch.autocast("cpu")(lambda values: model(values)), torch.ones(8, 4)
    assert syncguard.check(step, batch).checks == 1
    assert step(batch).dtype == torch.bfloat16


def profiled_job(device, guarded):
    model, events = torch.nn.Linear(256, 256).to(device), []

    def count(profiler):
        kernels = sum(e.device_type.name == "CUDA" and "gemm" in e.name for e in profiler.events())
        events.append((kernels, sum(each.name == "aten::addmm" for each in profiler.events())))

    profiler = profile(
        schedule=schedule(wait=2, warmup=1, active=3, repeat=1), on_trace_ready=count
    )

    def step(batch):
        model(batch.to(device)).sum().backward()
        if device == "cuda":
            torch.cuda.synchronize()
        profiler.step()

    with syncguard.Guard(every_n_steps=1, breadcrumbs=False) as guard, profiler:
        run = guard.wrap(step) if guarded else step
        for batch in torch.randn(8, 64, 256):
            run(batch)
    return events, guard.report


@each_device
def test_profile_holds_the_real_steps_alone(device):
    (expected,), _ = in_new_process(profiled_job, device, False)
    ((kernels, products),), report = in_new_process(profiled_job, device, True)
    assert products == expected[1] == 3 and (kernels > 0) == (device == "cuda")
    assert kernels == expected[0]
    assert (report.checks, report.skipped) == (5, {"a profiler is running": 3})


def test_python_profiler_counts_the_real_steps_alone():
    def step():
        pass

    with syncguard.Guard(every_n_steps=1) as guard, cProfile.Profile() as profiler:
        guard.wrap(step)()
    calls = [row[0] for key, row in pstats.Stats(profiler).stats.items() if key[2] == "step"]
    assert calls == [1] and guard.report.skipped == {"a profiler is running": 1}
