"""A check holds each tensor once more on the GPU, and rolls it back from wherever its copy lies."""

import pytest
import torch

import syncguard
from tests.cases.base import WIDTH, Case
from tests.expectations import each_framework
from tests.harness import assert_silent, digest, guarded, run, seed
from tests.processes import in_new_process

pytestmark = pytest.mark.gpu

SIZE = 16 << 20


def large():
    return torch.ones(SIZE // 4, device="cuda")


def replacing(held):
    held["kept"] = large()


def replacing_with_history(held):
    held["kept"] = large() * torch.ones((), device="cuda", requires_grad=True)
    held["kept"].sum().backward()


def replacing_the_container(held):
    held["kept"] = {"inner": [large()]}


def rebinding(held):
    held.setdefault("kept", large()).data = large()


def updating(held):
    held.setdefault("kept", large()).add_(1)


def training(held):
    if not held:
        held["weight"] = torch.nn.Parameter(large())
        held["optimizer"] = torch.optim.SGD([held["weight"]], momentum=0.9)
    held["optimizer"].zero_grad(set_to_none=False)
    held["weight"].square().sum().backward()
    held["optimizer"].step()


def updating_through_cupy(held):
    import cupy

    if not held:
        held["kept"] = cupy.asarray(large())
    held["kept"] += 1


def extra_in_replays(use, make_batch):
    """For each of two checks, how many more tensors of SIZE the GPU holds at the end of each replay
    than at the end of the real step."""
    held, batch, steps = {}, make_batch(), [[]]

    def step(batch):
        use(held)
        steps[-1].append(torch.cuda.memory_allocated())
        if not syncguard.is_replaying():
            steps.append([])

    with syncguard.Guard(every_n_steps=2, exclude=[steps]) as guard:
        step = guard.wrap(step)
        for _ in range(4):
            step(batch)
    assert guard.report.checks == 2 and not guard.report._coverage.stood_down
    return [[round((each - real) / SIZE) for each in replays] for *replays, real in steps[1::2]]


@pytest.mark.parametrize(
    "use", [replacing, replacing_with_history, replacing_the_container, rebinding]
)
def test_tensor_that_the_step_replaces_is_held_once(use):
    first, second = in_new_process(extra_in_replays, use, tuple)
    assert set(first) == set(second) == {1}


def test_batch_on_the_gpu_is_held_once():
    first, second = in_new_process(extra_in_replays, len, large)
    assert set(first) == set(second) == {1}


def test_tensor_that_stays_is_saved_on_the_gpu_after_one_replay():
    first, second = in_new_process(extra_in_replays, updating, tuple)
    assert first[0] == 0 and set(first[1:]) == set(second) == {1}


def test_cupy_array_is_not_taken_for_replaced():
    pytest.importorskip("cupy")
    first, _ = in_new_process(extra_in_replays, updating_through_cupy, tuple)
    assert set(first[1:]) == {1}


def test_parameters_gradients_and_optimizer_state_are_saved_on_the_gpu_at_once():
    first, second = in_new_process(extra_in_replays, training, tuple)
    assert set(first) == set(second) == {3}


class WritesThenReplaces(Case):
    """Its batch and a tensor that it replaces are both written first, so both need their copies."""

    def build(self):
        self.carried = torch.zeros(self.rows, WIDTH, device="cuda")
        self.total = torch.zeros(self.rows, WIDTH, device="cuda")

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs.mul_(0.5) + self.carried.data.mul_(0.5).add_(1))
        self.carried = features
        self.total += features.detach()
        return self.loss(features, labels)


@each_framework
def test_run_is_unchanged_with_copies_on_the_host(framework):
    seed()
    plain = WritesThenReplaces(rows=2048)
    run(framework, plain, None, steps=8)
    seed()
    case = WritesThenReplaces(rows=2048)
    assert_silent(guarded(framework, case, steps=8, every_n_steps=2))
    ours, theirs = ((each.state_dict(), each.carried, each.total) for each in (case, plain))
    assert digest(ours) == digest(theirs)
