"""Which iterations are recorded, and what the allocator's history says of the past."""

import pytest

import syncguard
from syncguard.cuda.memory_history import history_from
from syncguard.cuda.native import IS_BUILT
from syncguard.detectors.recordings.stretches import OPENING, Stretches
from syncguard.detectors.recordings.window import Window
from syncguard.runtime.account import Account, Activity
from syncguard.runtime.adapter import LoopAdapter
from syncguard.runtime.loop_state import LoopState


def simulate(steps, step_s, calls, waited_s=0.0, analysis_s=0.0, exposed=0):
    """Which steps are recorded, and the share of time that this costs."""
    account = Account(0.01)
    stretches, recorded, cost = Stretches(account), [], 0.0
    for _ in range(steps):
        recorded.append(stretches.records)
        if stretches.records:
            seconds = stretches.recorded(calls, exposed, 0, waited_s)
            account.spent[Activity.RECORDINGS] += seconds
            cost += seconds + analysis_s
            stretches.analysed(analysis_s)
        account.job_seconds += step_s
        stretches.count(step_s)
    return recorded, cost / (steps * step_s)


def test_every_iteration_is_recorded_while_the_host_waits_for_the_gpu():
    recorded, share = simulate(2000, 0.03, calls=1500, waited_s=0.01)
    assert all(recorded) and share == 0


@pytest.mark.parametrize(("exposed", "is_whole"), [(10, True), (1000, False)])
def test_long_wait_does_not_pay_for_the_calls_between_other_syncs(exposed, is_whole):
    recorded, share = simulate(20_000, 0.03, calls=1500, waited_s=0.01, exposed=exposed)
    assert all(recorded) == is_whole and 0 < share < 0.01


@pytest.mark.parametrize("analysis_s", [0.0, 0.02])
def test_job_that_is_all_python_is_recorded_in_stretches_within_the_budget(analysis_s):
    recorded, share = simulate(400_000, 0.003, calls=60, analysis_s=analysis_s)
    assert all(recorded[:OPENING]) and any(recorded[-50_000:]) and share < 0.01


def test_slow_analyses_in_the_opening_do_not_end_the_recording():
    stretches = Stretches(Account(0.01))
    for step in range(10 * OPENING):
        stretches.analysed(2.0 * (step < 8))
        stretches.count(0.03)
        assert stretches.records


def test_history_gives_the_blocks_that_were_in_use_at_its_start():
    def event(time_us, action, address):
        return {"time_us": time_us, "action": action, "addr": address, "size": 8, "stream": 0}

    blocks = [{"address": a, "requested_size": 8, "state": "active_allocated"} for a in (16, 32)]
    trace = [event(1, "alloc", 16), event(5, "free_requested", 48), event(6, "alloc", 32)]
    snapshot = {
        "segments": [
            {"address": 16, "total_size": 64, "blocks": blocks, "segment_pool_id": (0, 0)}
        ],
        "device_traces": [trace],
    }
    history = history_from(snapshot, 2000, capacity=100)
    assert history.blocks == [(16, 8), (48, 8)]
    assert [each.time for each in history.events] == [5000, 6000]
    assert history_from(snapshot, 0, capacity=3).since == 1000


@pytest.mark.skipif(not IS_BUILT, reason="the recorder was not built")
def test_patterns_are_news_to_a_loop_that_lies_where_an_earlier_one_did():
    options, news = syncguard.Guard()._monitor.options, []
    for _ in range(20):
        window = Window(loop := LoopState(LoopAdapter("step"), options, "guard"))
        for _ in range(2):
            window.start_step(loop, None)
            window.end_step()
            news.append(window.has_news)
            window.needs_analysis()
        del window, loop
    assert news == [True, False] * 20
