"""Where a plan puts delays and syncs, given plain events and an interceptor that only notes."""

from contextlib import contextmanager

import pytest
import torch

from syncguard.base.process import replaying
from syncguard.cuda import health
from syncguard.cuda.events import EventRecord, HostSync, StreamLaunch, StreamWait, Work, emit
from syncguard.replay.injector import DelayInjector
from syncguard.replay.plan import NORMAL, SYNCHRONIZED, Plan, Workaround
from syncguard.replay.recorder import TraceRecorder

MAIN, SIDE = StreamLaunch("main", 0), StreamLaunch("side", 7)
DOWNLOAD = StreamLaunch("main", 0, Work.DOWNLOAD, pinned_bytes=512)
NCCL = StreamLaunch("nccl", 9, is_collective=True)


class ScriptedInterceptor:
    """`calls` has each launch, as the name of its stream, among what the injector did."""

    def __init__(self, method="launches", busy=()):
        self.method = method
        self.busy = busy
        self.calls = []

    @contextmanager
    def listening(self, *listeners):
        self.listeners = listeners
        yield

    def play(self, event):
        if not isinstance(event, StreamLaunch):
            emit(self.listeners, event)
            return
        for listener in self.listeners:
            listener.before_launch(event)
        self.calls.append(event.stream)
        for listener in self.listeners:
            listener.after_launch()

    def delay(self, stream, seconds):
        self.calls.append(f"delay {stream} {seconds}")

    def wait_stream(self, waiter, awaited):
        self.calls.append(f"{waiter} waits for {awaited}")

    def is_idle(self, stream):
        if self.calls[-1] != f"poll {stream}":
            self.calls.append(f"poll {stream}")
        return stream not in self.busy


class Replay:
    def __init__(self, plan, events, workarounds=(), may_wait=True, **script):
        interceptor = ScriptedInterceptor(**script)
        recorder = TraceRecorder(plan.describe, find_places=bool(workarounds))
        injector = DelayInjector(interceptor, recorder, plan, workarounds, lambda: may_wait)
        with injector.injecting():
            for event in events:
                interceptor.play(event)
        self.calls = interceptor.calls
        self.trace = recorder.trace
        self.timed_out = injector.timed_out


@pytest.fixture
def place():
    """That of every scripted launch, since one line makes them all."""
    return Replay(Plan(describe=True), [MAIN]).trace.launches[0].place


def test_a_normal_replay_is_left_alone():
    assert Replay(NORMAL, [MAIN, SIDE, DOWNLOAD]).calls == ["main", "side", "main"]


def test_a_synchronized_replay_waits_for_every_launch():
    calls = Replay(SYNCHRONIZED, [MAIN, MAIN, SIDE]).calls
    assert calls == ["main", "poll main", "main", "poll main", "side", "poll side"]


def test_delays_are_inside_the_window_and_syncs_outside_it():
    plan = Plan(delays=dict.fromkeys(range(4), 0.5), start=1, end=6)
    assert Replay(plan, [MAIN, SIDE, MAIN, SIDE], method="operators").calls == [
        *("main", "poll main"),
        *("delay side 0.5", "side", "delay main 0.5", "main"),
        *("poll side", "poll main", "side", "poll side"),
    ]


def test_a_window_closes_just_before_or_just_after_a_launch():
    assert Replay(Plan(end=2), [SIDE, MAIN]).calls == ["side", "poll side", "main"]
    assert Replay(Plan(end=3), [SIDE, MAIN]).calls == ["side", "main", "poll side", "poll main"]


def test_kernels_of_one_stream_share_a_sync_outside_the_window():
    calls = Replay(Plan(start=4), [MAIN, MAIN, SIDE, SIDE, SIDE]).calls
    assert calls == ["main", "main", "poll main", "side", "side", "poll side", "side"]


def test_a_copy_outside_the_window_is_done_before_the_host_goes_on():
    assert Replay(Plan(start=2), [MAIN, DOWNLOAD]).calls == ["main", "main", "poll main"]


def test_an_idle_delay_starts_once_its_launch_is_done():
    calls = Replay(Plan(start=1, idle_s=0.5), [SIDE, MAIN]).calls
    assert calls == ["side", "poll side", "delay side 0.5", "main"]


def test_a_workaround_waits_for_its_stream_once_that_has_been_used(place):
    calls = Replay(NORMAL, [MAIN, SIDE, MAIN], [Workaround(place, awaited=1)]).calls
    assert calls == ["main", "side waits for side", "side", "main waits for side", "main"]


def test_a_workaround_with_no_stream_syncs_after_the_launch(place):
    assert Replay(NORMAL, [SIDE], [Workaround(place)]).calls == ["side", "poll side"]


def test_a_workaround_for_another_line_does_nothing():
    elsewhere = [Workaround(("other.py", 1)), Workaround(("other.py", 1), awaited=0)]
    assert Replay(NORMAL, [MAIN, SIDE], elsewhere).calls == ["main", "side"]


def test_nothing_is_waited_for_until_the_launches_of_nccl_are_over():
    assert Replay(SYNCHRONIZED, [MAIN, NCCL, NCCL, MAIN]).calls == [
        *("main", "poll main", "nccl", "nccl"),
        *("poll nccl", "main", "poll main"),
    ]


def test_a_send_or_receive_is_never_waited_for():
    calls = Replay(SYNCHRONIZED, [MAIN, NCCL, MAIN], may_wait=False).calls
    assert calls == ["main", "poll main", "nccl", "main", "poll main"]


@pytest.mark.parametrize("stuck", [NCCL, SIDE], ids=["collective", "kernel"])
def test_there_are_no_more_waits_after_one_has_timed_out(monkeypatch, stuck):
    monkeypatch.setattr(health, "PATIENCE_S", -1.0)
    replay = Replay(SYNCHRONIZED, [stuck, MAIN, MAIN], busy=[stuck.stream])
    assert replay.timed_out
    assert replay.calls == [stuck.stream, f"poll {stuck.stream}", "main", "main"]


def test_a_kernel_that_waits_for_a_later_launch_is_left_running():
    replay = Replay(SYNCHRONIZED, [MAIN._replace(may_await_signal=True), SIDE], busy=["main"])
    assert replay.trace.left_running and not replay.timed_out
    assert replay.calls == ["main", "poll main", "side", "poll main", "poll side"]


def test_a_custom_kernel_that_ends_by_itself_is_waited_for():
    replay = Replay(SYNCHRONIZED, [MAIN._replace(may_await_signal=True), SIDE])
    assert not replay.trace.left_running
    assert replay.calls == ["main", "poll main", "side", "poll side"]


def test_a_poll_waits_until_it_succeeds_and_is_no_host_sync(monkeypatch):
    interceptor, recorder = ScriptedInterceptor(), TraceRecorder()
    answers = iter([False, False, True, True])
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: next(answers))
    with replaying(), DelayInjector(interceptor, recorder, NORMAL).injecting():
        assert torch.cuda.Event.query(None)
    assert (recorder.trace.records, recorder.trace.waits) == ([], [])


@pytest.mark.parametrize("between", [EventRecord(), StreamWait(), HostSync(0.1), SIDE], ids=repr)
def test_a_launch_is_fresh_where_others_may_have_caught_up(between):
    launches = Replay(NORMAL, [MAIN, MAIN, between, MAIN]).trace.launches
    assert [launch.fresh for launch in launches if launch.stream == 0] == [True, False, True]


def test_a_wait_in_the_call_that_copied_makes_the_copy_blocking():
    interceptor, recorder = ScriptedInterceptor(), TraceRecorder()
    with interceptor.listening(recorder):
        for call, event in [(recorder.before_launch, DOWNLOAD), (recorder.on_sync, HostSync(0.5))]:
            call(event)
        interceptor.play(DOWNLOAD)
        interceptor.play(HostSync(0.25))
    trace = recorder.trace
    assert [launch.work for launch in trace.launches] == [Work.BLOCKING_DOWNLOAD, Work.DOWNLOAD]
    assert [wait.copy for wait in trace.waits] == [Work.BLOCKING_DOWNLOAD, None]
    assert trace.pinned_blocks == {512: 2}
