"""Bisection, noise, delays, the schedule and placement are tested with plain values."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from syncguard.detectors.races import bisect, delays
from syncguard.replay.plan import QUEUE_DEPTH, Launch, Plan, Trace, Work
from syncguard.replay.sketch import ROUNDING, sketch
from syncguard.replay.tolerance import Noise
from syncguard.state.digest import ROW, digest
from syncguard.state.placement import worth_moving

seeded = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def trace_of(*streams, copies=()):
    launches = [
        Launch(
            stream, Work.DOWNLOAD if i in copies else Work.KERNEL, streams[i - 1] != stream or not i
        )
        for i, stream in enumerate(streams)
    ]
    return Trace(launches, handles=list(range(len(set(streams)))))


@seeded
@given(st.data(), st.lists(st.integers(0, 1), min_size=2, max_size=300), st.booleans())
def test_bisection_finds_both_ends_in_few_questions(data, streams, by_host):
    late = data.draw(st.integers(0, len(streams) - 2))
    overtaker = data.draw(st.integers(late + 1, len(streams) - 1))
    streams[overtaker] = 1 - streams[late]
    needed, asked = 2 * overtaker + (not by_host), []

    def fails(plan):
        asked.append(plan)
        held = [i for i in plan.delays if plan.start <= i <= late and streams[i] == streams[late]]
        return bool(held) and plan.end >= needed

    plan = Plan(delays={streams.index(streams[late]): 0.01})
    window = bisect.find_window(plan, trace_of(*streams).launches, fails)
    assert len(asked) <= 25
    assert (window.late, window.overtaker) == (late, None if by_host else overtaker)
    assert fails(window.failing) and not fails(window.control)


def test_bisection_gives_up_on_a_difference_that_has_gone():
    asked, launches = [], trace_of(*[0, 1] * 512).launches

    def fails(plan):
        asked.append(plan)
        return False

    assert bisect.find_window(Plan(delays={1: 0.01}), launches, fails) is None
    assert len(asked) <= 15


@seeded
@given(st.integers(1, 2500), st.integers(0, 13))
def test_bisection_survives_any_one_wrong_answer(first, misleading):
    turns = itertools.count()
    found = bisect.first_true(0, 2500, lambda at: (at >= first) != (next(turns) == misleading))
    assert found == first


@pytest.mark.parametrize("culprit", range(5))
def test_host_code_is_narrowed_to_its_line(culprit):
    def fails(plan):
        return plan.end == 8 and (plan.line is None or plan.line > culprit)

    window = bisect.narrow_to_line(bisect.RaceWindow(0, Plan(end=8)), 5, fails)
    assert window.failing.line == culprit + 1 and not fails(window.control)


def test_one_stream_is_delayed_only_before_its_copies():
    assert delays.delayed_plans(trace_of(0, 0, 0), 0.01, turn=0) == []
    (plan,) = delays.delayed_plans(trace_of(0, 0, 0, copies=[1]), 0.01, turn=0)
    assert plan.delays == {1: 0.01}


def test_long_delays_take_turns_and_their_sum_is_bounded():
    trace, held = trace_of(*[0, 1] * 200), set()
    for turn in range(100):
        plan = delays.delayed_plans(trace, 0.1, turn)[1]
        assert sum(plan.delays.values()) < 0.31
        held |= {index for index, seconds in plan.delays.items() if seconds == 0.1}
    assert held == set(range(1, 400, 2))


def timed(trace, seconds_each):
    for index, launch in enumerate(trace.launches):
        launch.time = index * seconds_each
    trace.seconds = len(trace.launches) * seconds_each
    return trace


def test_busy_stream_is_held_only_until_its_queue_is_full():
    trace = timed(trace_of(0, 1, *[0] * 20_000), 1e-4)
    busy, quiet = delays.delayed_plans(trace, 2.0, turn=0)
    assert busy.delays[2] == pytest.approx(delays.SHORTEST_S + QUEUE_DEPTH * 1e-4)
    assert quiet.delays == {1: 2.0}


def test_long_step_gets_a_delay_as_long_as_itself_every_fourth_turn():
    long, short = (timed(trace_of(0, 1, *[0] * count), 1 / count) for count in (20_000, 2000))
    assert [delays.delay_length(long, turn) > 1 for turn in range(5)] == [1, 0, 0, 0, 1]
    assert all(delays.delay_length(short, turn) > 1 for turn in range(5))


def test_delay_is_cut_to_its_window_but_outlasts_it():
    trace, plan = timed(trace_of(*[0, 1] * 500), 1e-3), Plan({100: 1.25}, start=100, end=401)
    assert 0.101 < delays.shortened(plan, trace).delays[100] < 0.2
    for uncut in (Plan({100: 1.25}, start=100), Plan({100: 1.25}, start=100, end=400, line=3)):
        assert delays.shortened(uncut, trace) == uncut


@seeded
@given(st.integers(9, 3_000_000), st.sampled_from([1e-4, 1e-2, 0.3]))
def test_sketches_estimate_the_distance(size, error):
    rng = torch.Generator().manual_seed(size)
    values, noise = torch.randn(2, size, generator=rng)
    true = (error * noise.norm() / values.norm()).item()
    one, other = (sketch([("x", each)]) for each in (values, values + error * noise))
    assert true / 5 < one.distances(other)["x"] < true * 5


def test_sketch_does_not_depend_on_its_neighbours():
    values = torch.randn(20_000)
    alone, crowded = sketch([("x", values)]), sketch([("y", torch.ones(9000)), ("x", values)])
    assert alone.distances(crowded) == {"y": 1.0}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.arange(100), torch.arange(100).flip(0)),
        (torch.ones(3), torch.tensor([1, float("nan"), 1])),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.tensor([True]), torch.tensor([False])),
        (torch.ones(2, dtype=torch.cfloat), torch.ones(2) * 1j),
        (np.ones(3), np.zeros(3)),
        (1, 2),
        (0.0, float("inf")),
        (np.float32("inf"), np.float32(0)),
        ("yes", "no"),
    ],
)
def test_differences_of_every_kind_show_and_equals_do_not(one, other):
    first, again, second = (sketch([("x", each)]) for each in (one, one, other))
    assert not Noise().wrong(first, again)
    assert "x" in Noise().wrong(first, second)


def test_a_huge_mask_does_not_drown_a_wrong_value():
    masked = [torch.randn(64, 1024).index_fill(1, torch.arange(16), -1e9) for _ in range(2)]
    right, again, wrong = (sketch([("x", masked[place])]) for place in (0, 0, 1))
    assert not Noise().wrong(right, again) and Noise().wrong(right, wrong)["x"] > ROUNDING


def test_a_huge_mask_does_not_hide_values_in_another_order():
    masked = torch.randn(64, 1024).index_fill(1, torch.arange(16), torch.finfo().min / 4096)
    assert Noise().wrong(sketch([("x", masked)]), sketch([("x", masked.flip(0))]))


def test_rounding_of_huge_values_is_not_wrong():
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0)) * 1e5
    one, other = sketch([("x", values)]), sketch([("x", values.nextafter(2 * values))])
    assert one.distances(other) and not Noise().wrong(one, other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_sketch_carries_the_digest_of_each_tensor(dtype):
    sizes = [1, 0, 128, 129, 4097, ROW, 3 * ROW + 1, 257 * ROW + 1, 5]
    tensors = {str(size): torch.randint(1 << 40, (size,)).to(dtype) for size in sizes}
    expected = [int(digest(tensor) or 0) for tensor in tensors.values()]
    assert sketch(tensors.items()).digests.tolist() == expected


@pytest.mark.parametrize("values", [torch.tensor([1 << 40, 0]), torch.tensor([1e12, 0]).double()])
def test_difference_that_float32_cannot_hold_shows_but_is_not_wrong(values):
    one, other = sketch([("x", values)]), sketch([("x", values + torch.tensor([1, 0]))])
    assert one.distances(other) and not Noise().wrong(one, other)


def test_last_bit_shows_in_the_distance_but_is_not_wrong():
    values = torch.randn(10_000)
    nudged = values.index_copy(0, torch.tensor(7), values[7:8].nextafter(torch.tensor(9.0)))
    one, other = sketch([("x", values)]), sketch([("x", nudged)])
    assert 0 < one.distances(other)["x"] < ROUNDING and not Noise().wrong(one, other)


def test_each_value_has_its_own_tolerance():
    def replay(noisy, exact=0.0):
        rng = torch.Generator().manual_seed(round(noisy * 1e6))
        ones = torch.ones(1000)
        return sketch([("a", ones + noisy * torch.randn(1000, generator=rng)), ("b", ones + exact)])

    noise = Noise()
    noise.learn([replay(0.01), replay(0.0101), replay(0.0102)])
    assert list(noise.wrong(replay(0.01), replay(0.0103, exact=1e-3))) == ["b"]
    assert list(noise.wrong(replay(0.01), replay(1.0))) == ["a"]


def test_clocks_are_left_out_and_a_noisy_loss_is_not():
    def replay(seconds, loss):
        return sketch([("seconds", seconds), ("loss", torch.tensor(loss).item())])

    noise = Noise()
    noise.learn([replay(12.0001, 2.3001), replay(12.0002, 2.3002)])
    assert noise.time_dependent == {"seconds"}
    assert list(noise.wrong(replay(12.0, 2.3), replay(50.0, 9.0))) == ["loss"]


@pytest.mark.parametrize(
    ("mebibytes", "moved"),
    [([0.5, 0.5], set()), ([24, 0.5, 0.75], {0, 2}), ([5000, 24], {1}), ([3000, 2000], {1})],
)
def test_copies_go_to_the_host_past_one_mebibyte_and_up_to_four_gibibytes(mebibytes, moved):
    assert worth_moving({key: int(size * 2**20) for key, size in enumerate(mebibytes)}, 0) == moved


@pytest.mark.parametrize(("snapshot_mebibytes", "moved"), [(400, set()), (200, {0})])
def test_batch_that_is_a_small_part_of_the_snapshot_stays_on_the_gpu(snapshot_mebibytes, moved):
    assert worth_moving({0: 77 << 20}, snapshot_mebibytes << 20) == moved
