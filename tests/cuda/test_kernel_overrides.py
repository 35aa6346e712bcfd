"""An overridden operator that waits must leave the GIL to the other threads."""

import faulthandler
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import syncguard
from syncguard.cuda.kernel_overrides import Overrides
from syncguard.distributed import dummy_collectives
from tests.harness import assert_silent
from tests.processes import in_new_process
from tests.ranks import on_ranks


def passing_on(calls):
    def handler(operator, args, kernel):
        calls.append(operator)
        return kernel(*args)

    return handler


def many_small_collectives():
    """gloo's threads free each tensor, which takes the GIL, with the lock of their queue held."""
    calls = []
    overrides = Overrides(passing_on(calls), dummy_collectives.operators("CPU"), "CPU")
    for index in range(4000):
        dist.all_reduce(torch.ones(1), async_op=bool(index % 2))
    overrides.close()
    return len(calls)


def test_collectives_do_not_deadlock_with_gloos_threads():
    assert on_ranks(1, many_small_collectives) == [4000]


WAITING = {
    "mask": lambda values, ones: values[ones == 1],
    "assignment by mask": lambda values, ones: values.clone().index_put_((ones == 1,), values + 1),
    "repeat_interleave": lambda values, ones: torch.repeat_interleave(ones),
    "segment_reduce": lambda values, ones: torch.segment_reduce(values, "sum", lengths=ones),
}
UPLOADING = {
    "index on the CPU": lambda values, ones: values[torch.tensor([3, 1])],
    "value on the CPU": lambda values, ones: values.clone().index_put_((ones,), torch.tensor(2.0)),
}


def other_threads_turns(device, names):
    """By call, the most turns that a thread got inside one kernel. On the CPU, size is the wait."""

    def tick():
        while True:
            time.sleep(0.001)
            ticks.append(None)

    def handler(operator, args, kernel):
        if device == "cuda":
            torch.cuda._sleep(400_000_000)
        before = len(ticks)
        result = kernel(*args)
        turns.append(len(ticks) - before)
        return result

    size, ticks, most = 4_000_000 if device == "cpu" else 8, [], {}
    operands = torch.rand(size, device=device), torch.ones(size, dtype=torch.long, device=device)
    sys.setswitchinterval(60)  # the GIL changes hands only where it is released
    threading.Thread(target=tick, daemon=True).start()
    for name in names:
        call, turns = (WAITING | UPLOADING)[name], []
        expected = call(*operands)
        overrides = Overrides(handler, backend=device.upper())
        assert torch.equal(call(*operands), expected)
        most[name] = max(turns)
        overrides.close()
    return most


@pytest.mark.parametrize(
    ("device", "names"),
    [("cpu", [*WAITING]), pytest.param("cuda", [*WAITING, *UPLOADING], marks=pytest.mark.gpu)],
)
def test_other_threads_run_while_an_operator_waits(device, names):
    turns = in_new_process(other_threads_turns, device, names)
    assert all(count > 1 for count in turns.values()), turns


def test_calls_on_other_backends_are_counted():
    """The CPU stands for the backend that is overridden, and the meta device for any other."""
    overrides = Overrides(passing_on(calls := []), ["index.Tensor"], "CPU")
    for device in ("cpu", "meta", "meta"):
        torch.ones(3, device=device)[torch.zeros(1, dtype=torch.long, device=device)]
    passed_on = overrides.take_other_backends_calls()
    overrides.close()
    assert (calls, passed_on) == (["index.Tensor"], {"index.Tensor": 2})


def launches_behind_a_host_function():
    """The queue fills up behind a Python callback, which needs the GIL to let the GPU go on."""
    import cupy

    faulthandler.dump_traceback_later(60, exit=True)
    values, rows = torch.ones(8, device="cuda"), torch.arange(8, device="cuda")
    overrides, done = Overrides(passing_on(calls := [])), []
    values.index_select(0, rows).sum().item()
    torch.cuda._sleep(2_000_000_000)
    cupy.cuda.Stream.null.launch_host_func(done.append, None)
    for _ in range(3000):
        values.index_select(0, rows)
    torch.cuda.synchronize()
    overrides.close()
    return len(done), len(calls) > 3000


@pytest.mark.gpu
def test_launch_into_a_full_queue_leaves_the_gil_to_a_host_function():
    pytest.importorskip("cupy")
    assert in_new_process(launches_behind_a_host_function) == (1, True)


def calls_here_and_in_a_worker():
    def count(_=None):
        torch.ones(3)[torch.tensor([1])]
        return overrides.take_other_backends_calls().total()

    overrides = Overrides(passing_on([]), ["index.Tensor"])
    loader = DataLoader([0], num_workers=1, collate_fn=count, multiprocessing_context="fork")
    return [*loader, count()]


def test_loaders_worker_does_not_pay():
    assert in_new_process(calls_here_and_in_a_worker) == [0, 1]


def masks_in_replays():
    def step(batch):
        total.add_(batch[batch > 0].sum() if len(steps) else 0)
        steps.append(None)

    calls, steps, total = [], [], torch.zeros(())
    overrides = Overrides(passing_on(calls), backend="CPU")
    with syncguard.Guard(every_n_steps=2) as guard:
        guarded = guard.wrap(step)
        for _ in range(8):
            guarded(torch.tensor([-1.0, 2.0]))
    overrides.close()
    return total.item(), len(calls), guard.report


def test_step_with_an_overridden_operator_is_checked():
    total, calls, report = in_new_process(masks_in_replays)
    assert (total, calls, report.checks) == (14, 7, 4)  # a replay's calls are rolled back
    assert_silent(report)
