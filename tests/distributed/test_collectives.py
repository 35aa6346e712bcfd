"""Ranks that communicate in their steps end as they would have, on gloo and on real NCCL."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from syncguard.base import torch_private
from syncguard.cuda.kernel_overrides import Overrides
from syncguard.distributed import dummy_collectives
from tests.cases import collectives as programs
from tests.harness import DEVICES, bugs
from tests.processes import forked_python
from tests.ranks import free_port, on_ranks
from tests.variants import full

on_nccl = [pytest.mark.gpu, pytest.mark.nccl]
each_backend = pytest.mark.parametrize(
    ("backend", "device"), [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=on_nccl)]
)
CHECKS = programs.STEPS // 2
COMMUNICATING = [
    programs.tensor_parallel,
    programs.pipeline,
    programs.send_and_receive,
    programs.receive_posted_first,
    programs.grouped_ring,
    programs.several_groups,
    programs.pending_across_steps,
]


def with_nccl(program):
    variant = pytest.param(program, "nccl", "cuda", marks=on_nccl)
    return variant if program in (programs.pipeline, programs.several_groups) else full(variant)


@pytest.fixture(autouse=True)
def _room_in_the_flight_recorder(monkeypatch):
    """Several jobs share a process here, and each must find all the earlier sends recorded."""
    monkeypatch.setenv(torch_private.FLIGHT_RECORDER_VARIABLE, "20000")


def assert_unchanged(results, checks, device):
    for identical, report in results:
        assert identical and not bugs(report) and not report._coverage.stood_down, report
        assert report.checks == checks, report
        assert report.cuda_checked == (device == "cuda")


def with_each_taker(program, device, takers):
    return [programs.with_and_without(program, device, taker) for taker in takers]


@pytest.mark.parametrize(
    ("program", "backend", "device"),
    [
        *((program, "gloo", "cpu") for program in COMMUNICATING),
        *(with_nccl(program) for program in COMMUNICATING),
    ],
)
def test_step_is_checked_and_any_one_rank_may_give_a_replay_up(program, backend, device):
    if (program, backend) == (programs.pipeline, "gloo") and torch.__version__ < "2.7":
        pytest.skip("this torch's pipeline hangs on gloo with no guard")
    for whole, *cut in on_ranks(2, with_each_taker, program, device, [None, 0, 1], backend=backend):
        assert_unchanged([whole], CHECKS, device)
        assert_unchanged(cut, CHECKS - 1, device)
        assert all("takes from a queue" in next(iter(report.skipped)) for _, report in cut)


@pytest.mark.parametrize(
    ("size", "backend", "device"),
    [(3, "gloo", "cpu"), pytest.param(2, "nccl", "cuda", marks=on_nccl)],
)
def test_rank_that_gave_up_stands_in_for_every_kind_of_collective(size, backend, device):
    arguments = programs.every_collective, device, [0, size - 1]
    for results in on_ranks(size, with_each_taker, *arguments, backend=backend):
        assert_unchanged(results, CHECKS - 2, device)  # DDP is not ready for the first


@pytest.mark.parametrize("device", DEVICES)
def test_rank_that_gave_up_stands_in_for_a_sparse_gradient(device):
    """On gloo: NCCL has no sparse reduction."""
    arguments = programs.sparse_embedding, device, [None, 0, 1]
    for whole, *cut in on_ranks(2, with_each_taker, *arguments):
        assert_unchanged([whole], CHECKS - 1, device)  # DDP is not ready for the first
        assert_unchanged(cut, CHECKS - 2, device)


def reductions_described():
    def note(operator, args, kernel):
        kinds.append(dummy_collectives.describe(operator, args)["arguments"]["reduce_op"])
        return kernel(*args)

    kinds, model = [], torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    overrides = Overrides(note, ["c10d::allreduce_", "c10d::reduce_"], "CPU")
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
    dist.reduce(torch.ones(1), 0, dist.ReduceOp.MIN)
    model(torch.ones(1)).backward()
    overrides.close()
    return [dist.ReduceOp.RedOpType(kind).name for kind in kinds]


def test_stand_in_has_the_kind_of_the_reduction():
    assert on_ranks(2, reductions_described) == [["MAX", "MIN", "SUM"]] * 2


def with_a_shorter_wait(program, device):
    from syncguard.cuda import health
    from syncguard.distributed import collectives

    collectives._PENDING_S, health.PATIENCE_S = 0.2, 3
    return programs.with_and_without(program, device)


@each_backend
def test_message_in_flight_between_steps_is_not_taken_by_a_replay(backend, device):
    program = programs.message_for_the_next_step
    results = on_ranks(2, with_a_shorter_wait, program, device, backend=backend)
    assert_unchanged(results, 0, device)
    assert all("in flight between steps" in next(iter(report.skipped)) for _, report in results)


@pytest.mark.gpu
@pytest.mark.nccl
def test_groups_in_other_orders_cost_one_check():
    program = programs.groups_in_other_orders
    results = on_ranks(2, with_a_shorter_wait, program, "cuda", backend="nccl")
    assert_unchanged(results, CHECKS - 1, "cuda")
    assert all("guard's own waits" in next(iter(report.skipped)) for _, report in results)


@each_backend
def test_collective_that_ranks_start_a_step_apart_is_not_waited_for(backend, device):
    program = programs.collective_a_step_apart
    assert_unchanged(on_ranks(2, with_a_shorter_wait, program, device, backend=backend), 0, device)


def after_a_profiler():
    with torch.profiler.profile():
        torch.ones(1, device="cuda").add_(1)
    some = programs.pipeline, programs.receive_posted_first, programs.several_groups
    return [programs.with_and_without(program, "cuda") for program in some]


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.full
def test_operator_fallback_waits_for_no_collective_that_cannot_finish():
    for results in on_ranks(2, after_a_profiler, backend="nccl"):
        assert_unchanged(results, CHECKS, "cuda")
        assert all(report._coverage.methods == ["operators"] for _, report in results)


@pytest.mark.gpu
@pytest.mark.nccl
def test_step_that_sends_is_not_replayed_with_the_flight_recorder_off(monkeypatch):
    monkeypatch.setenv(torch_private.FLIGHT_RECORDER_VARIABLE, "0")
    program = programs.message_for_the_next_step
    results = on_ranks(2, with_a_shorter_wait, program, "cuda", backend="nccl")
    assert_unchanged(results, 0, "cuda")
    assert all("in flight" in next(iter(report.skipped)) for _, report in results)


RESTARTED = """
import os, pathlib, torch, torch.distributed as dist, syncguard
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank = int(os.environ["RANK"])
# gloo's own keys would be stale too, so the group gets new ones and the guard the old store.
own = dist.PrefixStore(str(attempt), store)
dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
syncguard.base.torch_private.default_store = lambda: store
with syncguard.Guard(every_n_steps=2) as guard:
    step = guard.wrap(lambda values: dist.all_reduce(values))
    for index in range(6):
        step(torch.ones(1))
        if (attempt, rank, index) == (0, 1, 3):
            os._exit(1)
pathlib.Path(f"checks-{attempt}-{rank}").write_text(str(guard.report.checks))
"""


@pytest.mark.full
def test_job_that_torchrun_restarts_is_checked_as_a_new_one():
    Path("job.py").write_text(RESTARTED)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    options = ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = forked_python(*launcher, *options, "job.py")
    assert done.returncode == 0, done.stderr
    assert [Path(f"checks-1-{rank}").read_text() for rank in range(2)] == ["3", "3"]
