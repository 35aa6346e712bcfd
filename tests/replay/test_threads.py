"""What other threads and signal handlers do during a check is kept, and no wait for them hangs."""

import contextlib
import os
import queue
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

import syncguard
from syncguard.replay import deadline, threads
from tests.harness import GUARDS, QUIET, patchable, seed, signal_from_outside

STEPS = 6


@contextlib.contextmanager
def beside(*actions):
    started = [threading.Thread(target=action, daemon=True) for action in actions]
    for thread in started:
        thread.start()
    yield started
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def guarded_steps(step, **options):
    with syncguard.Guard(**{"every_n_steps": 1, **options}) as guard:
        step = guard.wrap(step)
        for _ in range(STEPS):
            step()
    assert not guard.report._coverage.stood_down
    return guard.report


@pytest.mark.parametrize("pause", [0.002, 0])
def test_writes_of_a_thread_and_of_the_step_to_the_same_objects_are_all_kept(pause):
    rows, table, counts, lock, stop = [], {}, torch.zeros(2), threading.Lock(), threading.Event()
    made = []

    def actor():
        count = 0
        while not stop.is_set():
            with lock:
                rows.append(count)
                table[count] = counts[0].add_(1).item()
                time.sleep(pause / 2)
            count += 1
            time.sleep(max(pause, 1e-4))
        made.append(count)

    def step():
        with lock:
            rows.append("step")
            counts[1] += 1
        time.sleep(0.01)

    before = patchable(), threading.gettrace()
    with beside(actor):
        report = guarded_steps(step)
        stop.set()
    assert report.checks == STEPS and (patchable(), threading.gettrace()) == before
    assert [row for row in rows if row != "step"] == list(table) == list(range(made[0]))
    assert rows.count("step") == STEPS and counts.tolist() == [made[0], STEPS]


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_draws_of_a_thread_are_not_rewound(draw):
    seed()
    expected, drawn = [draw() for _ in range(60)], []
    seed()
    with beside(lambda: [(time.sleep(0.005), drawn.append(draw())) for _ in expected]):
        assert guarded_steps(lambda: time.sleep(0.02)).checks == STEPS
    assert drawn == expected


def test_write_is_kept_when_its_thread_wakes_as_a_replay_is_given_up():
    state = {}

    def writer():
        state["written"] = time.sleep(0.15)

    def step():
        try:
            os.utime(".")
        finally:
            time.sleep(0.3 * syncguard.is_replaying())

    with beside(writer):
        assert guarded_steps(step, every_n_steps=STEPS).checks == 0
    assert state == {"written": None}


def test_thread_never_sees_a_replays_state():
    state, seen, stop = {"replaying": False}, set(), threading.Event()

    def watcher():
        while not stop.wait(0.001):
            seen.update((state["replaying"], syncguard.is_replaying()))

    def step():
        state["replaying"] = syncguard.is_replaying()
        time.sleep(0.02)

    with beside(watcher):
        assert guarded_steps(step).checks == STEPS
        stop.set()
    assert seen == {False}


def test_excluded_thread_runs_on():
    ticks, during, stop = [], [], threading.Event()

    def heartbeat():
        while not stop.wait(0.001):
            ticks.append(1)

    def step():
        before = len(ticks)
        time.sleep(0.05)
        during.append(len(ticks) > before)

    with beside(heartbeat) as started:
        assert guarded_steps(step, exclude=[*started, ticks, during]).checks == STEPS
        stop.set()
    assert all(during)


def test_timer_that_fires_in_a_check_stops_the_trainer():
    class Preempted(BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                threading.Timer(0.15, setattr, (self.trainer, "should_stop", True)).start()

        def training_step(self, batch, batch_idx):
            time.sleep(0.3 * (batch_idx == 2))
            return super().training_step(batch, batch_idx)

    guard = GUARDS["lightning"](every_n_steps=3)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, limit_val_batches=0, callbacks=guard, **QUIET
    )
    trainer.fit(Preempted())
    assert (trainer.global_step, guard.report.checks) == (3, 1)


def by_future(jobs):
    future = Future()
    jobs.put(lambda: future.set_result(1))
    future.result()


def by_event(jobs):
    jobs.put((done := threading.Event()).set)
    done.wait()


def by_reply_queue(jobs):
    replies = queue.SimpleQueue()
    jobs.put(lambda: replies.put(1))
    replies.get()


def by_lock(jobs):
    (lock := threading.Lock()).acquire()
    jobs.put(lock.release)
    lock.acquire()


def by_sleeping(jobs):
    done = []
    jobs.put(lambda: done.append(1))
    while not done:
        time.sleep(0.001)


def by_spinning(jobs):
    done = []
    jobs.put(lambda: done.append(1))
    while not done:
        pass


def by_a_new_thread(jobs):
    (thread := threading.Thread(target=jobs.put, args=[int])).start()
    thread.join()


@pytest.mark.parametrize(
    "wait",
    [by_future, by_event, by_reply_queue, by_lock, by_sleeping, by_spinning, by_a_new_thread],
)
def test_step_that_waits_for_a_worker_does_not_hang(wait, monkeypatch):
    monkeypatch.setattr(deadline, "_SHORTEST_S", 0.1)
    monkeypatch.setattr(deadline, "_STEPS", 1)
    jobs, done = queue.Queue(), []
    with beside(lambda: [done.append(job()) for job in iter(jobs.get, None)]):
        report = guarded_steps(lambda: wait(jobs), every_n_steps=3)
        jobs.put(None)
    ((reason, count),) = report.skipped.items()
    assert (len(done), count) == (STEPS, 2) and "test_threads.py:" in reason


def test_task_for_a_pool_is_part_of_the_replay():
    sums, saved = [], []

    def task(value):
        sums.append(value)
        if not syncguard.is_replaying():
            saved.append(value)
        return value

    with ThreadPoolExecutor(1) as pool:
        report = guarded_steps(lambda: pool.submit(task, 1).result(), exclude=[saved])
    assert report.checks == len(sums) == len(saved) == STEPS


def test_lock_that_a_replay_took_is_free_after_it_was_given_up():
    lock, commands = threading.Lock(), queue.Queue()

    def step():
        assert lock.acquire(timeout=5)
        commands.put(1), commands.get()
        lock.release()

    assert guarded_steps(step).checks == 0


def test_wait_for_a_lock_that_the_guard_cannot_find_loses_no_write(monkeypatch):
    monkeypatch.setattr(deadline, "_SHORTEST_S", 0.1)
    monkeypatch.setattr(deadline, "_STEPS", 1)
    monkeypatch.setattr(torch, "hidden_lock", threading.Lock(), raising=False)
    rows, arrivals, has_it = [], [], threading.Event()

    def writer():
        with torch.hidden_lock:
            has_it.set()
            while not arrivals:
                time.sleep(0.005)
            rows.append("thread")

    def step(is_late):
        if is_late:
            arrivals.append(True)
            with torch.hidden_lock:
                rows.append("step")

    with syncguard.Guard(every_n_steps=2) as guard:
        step = guard.wrap(step)
        step(False)
        with beside(writer):
            has_it.wait()
            step(True)
    assert rows == ["thread", "step"] and "waits for" in next(iter(guard.report.skipped))


def test_buffer_that_a_thread_is_reading_into_is_not_rolled_back(monkeypatch):
    monkeypatch.setattr(threads, "_SETTLING_S", 0.02)
    buffer, (ours, theirs) = bytearray(1), socket.socketpair()
    with ours, theirs, beside(lambda: theirs.recv_into(buffer)):
        report = syncguard.check(lambda: buffer[0])
        ours.send(b"x")
    assert buffer == b"x" and "another thread is busy" in next(iter(report.skipped))


def test_poll_of_an_empty_queue_is_checked():
    commands = queue.Queue()

    def step():
        with contextlib.suppress(queue.Empty):
            commands.get_nowait()

    assert guarded_steps(step).checks == STEPS


def test_what_a_signal_handler_writes_is_kept():
    ticks, sent = [], []

    def step():
        ticks.append("step")
        if syncguard.is_replaying():
            sent.append(signal_from_outside(signal.SIGVTALRM))

    before = signal.signal(signal.SIGVTALRM, lambda *_: ticks.append("signal"))
    try:
        assert guarded_steps(step, exclude=[sent, "libc"]).checks == STEPS
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert (ticks.count("step"), ticks.count("signal")) == (STEPS, len(sent))


def test_guards_in_two_threads_leave_each_others_steps_alone():
    results, stdout = [], sys.stdout

    def job():
        saved, counts = [], []

        def step():
            time.sleep(0.01)
            counts.append(1)
            if not syncguard.is_replaying():
                saved.append(len(counts))

        results.append((guarded_steps(step, exclude=[saved]).checks, saved))

    with beside(job, job):
        pass
    assert results == [(STEPS, list(range(1, STEPS + 1)))] * 2 and sys.stdout is stdout


def test_check_that_is_stuck_says_that_it_is_the_guards():
    with syncguard.Guard(every_n_steps=1, hang_timeout_s=0.4) as guard:
        guard.wrap(lambda: time.sleep(syncguard.is_replaying()))()
    (finding,) = guard.report.findings
    assert finding.kind == "hang" and "SyncGuard's own check" in finding.message
