"""A thread or a process saves a checkpoint while training goes on. Events order them."""

import contextlib
import io
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch

import syncguard
from tests.cases.base import Case
from tests.expectations import each_framework
from tests.harness import DEVICES, bugs, digest, guarded, lines_of, marked_lines, run, seed
from tests.processes import in_new_process


class Pause:
    """Holds up the save that pickles it until training has gone on."""

    def __init__(self, event=threading.Event):
        self.reached, self.over = event(), event()

    def __reduce__(self):
        self.reached.set()
        assert self.over.wait(30)
        return int, ()


def train(after_step, steps=4, every_n_steps=100, device="cpu", **options):
    model = torch.nn.Linear(4, 2, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()  # culprit

    with syncguard.Guard(every_n_steps=every_n_steps, **options) as guard:
        guarded = guard.wrap(step)
        for number in range(steps):
            guarded(torch.ones(3, 4, device=device))
            after_step(number, model)
    assert not guard.report._coverage.stood_down
    return guard.report


def background_saver(starts_late, fixed, **options):
    """Returns the report, and whether the file holds the weights that were asked for."""
    pause, file, kept = Pause(), io.BytesIO(), {}

    def write(checkpoint):
        if starts_late:
            pause.__reduce__()
        torch.save(checkpoint, file)  # culprit

    def after_step(number, model):
        if number == 1:
            state, kept["weight"] = model.state_dict(), model.weight.detach().clone()  # culprit
            for name in state if fixed else ():
                state[name] = state[name].to("cpu", copy=True)
            kept["save"] = pool.submit(write, {"model": state, "pause": pause})
            assert pause.reached.wait(30)
        elif number == 2:
            pause.over.set()
            kept["save"].result()

    with ThreadPoolExecutor(1) as pool:
        report = train(after_step, **options)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return report, torch.equal(saved["model"]["weight"].cpu(), kept["weight"].cpu())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("starts_late", [False, True])
@pytest.mark.parametrize("every", [1, 100])
def test_torn_checkpoint_names_the_request_the_save_and_the_write(starts_late, every, device):
    report, is_right = background_saver(starts_late, False, every_n_steps=every, device=device)
    (finding,) = bugs(report)
    assert not is_right and finding.kind == "torn-checkpoint"
    assert [site.role for site in finding.sites] == ["requested", "saved", "changed"]
    assert marked_lines(background_saver) <= lines_of(finding)
    assert {(finding.sites[2].file, finding.sites[2].line)} == marked_lines(train)
    assert finding.sites[1].library is None
    assert finding.sites[2].library.file.endswith("sgd.py") and sys.gettrace() is None
    assert finding.evidence["values"] == ["model.weight", "model.bias"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("starts_late", [False, True])
def test_saving_a_copy_is_silent(starts_late, device):
    report, is_right = background_saver(starts_late, fixed=True, device=device)
    assert is_right and not bugs(report)


def test_state_dict_that_is_filled_before_it_is_handed_over_is_silent():
    staging, pause, saves = torch.nn.Linear(4, 2), Pause(), []

    def write(state):
        pause.__reduce__()
        torch.save(state, io.BytesIO())

    def after_step(number, model):
        if number == 1:
            for name, target in (state := staging.state_dict()).items():
                target.copy_(model.state_dict()[name])
            saves.append(pool.submit(write, state))
        elif number == 2:
            pause.over.set()
            saves[0].result()

    with ThreadPoolExecutor(1) as pool:
        assert not bugs(train(after_step))


def test_torn_checkpoint_obeys_on_finding_and_leaves_no_patch():
    before = torch.nn.Module.state_dict, dict(vars(torch.serialization))
    with pytest.raises(syncguard.SyncGuardError, match="torn-checkpoint"):
        background_saver(False, fixed=False, on_finding="raise")
    assert (torch.nn.Module.state_dict, vars(torch.serialization)) == before


def test_live_view_that_is_saved_between_steps_is_silent():
    views = []

    def after_step(number, model):
        views.append(views[0] if views else model.state_dict())
        pool.submit(torch.save, views[0], io.BytesIO()).result()

    with ThreadPoolExecutor(1) as pool:
        assert not bugs(train(after_step))


@contextlib.contextmanager
def executor():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool.submit


@contextlib.contextmanager
def thread_pool():
    with ThreadPool(1) as pool:
        pool.apply(int)
        yield pool.apply_async


@contextlib.contextmanager
def queue_worker(kind=queue.Queue):
    jobs = kind()

    def work():
        while job := jobs.get():
            job()

    (worker := threading.Thread(target=work, daemon=True)).start()
    yield jobs.put
    jobs.put(None)
    worker.join()


@contextlib.contextmanager
def new_threads():
    yield lambda job: threading.Thread(target=job).start()


def simple_queue_worker():
    return queue_worker(queue.SimpleQueue)


@pytest.mark.parametrize(
    "saver", [executor, thread_pool, queue_worker, simple_queue_worker, new_threads]
)
@pytest.mark.parametrize("handed_over_at", [1, 5])
@pytest.mark.parametrize("how", ["refilled", "awaited", "torn"])
def test_state_dict_is_free_to_change_until_it_is_handed_over(saver, handed_over_at, how):
    staging, pause, is_saved, kept = torch.nn.Linear(4, 2), Pause(), threading.Event(), {}

    def write():
        pause.__reduce__()
        torch.save(kept["state"], io.BytesIO())
        is_saved.set()

    def after_step(number, model):
        if number == (handed_over_at if how == "torn" else 0):
            kept["state"] = (staging if how == "refilled" else model).state_dict()
        if number == handed_over_at:
            staging.load_state_dict(dict(model.named_parameters()))
            submit(write)
            assert pause.reached.wait(30)
        if number == handed_over_at + (how != "awaited"):
            pause.over.set()
            assert is_saved.wait(30)

    with saver() as submit:
        found = [finding.kind for finding in bugs(train(after_step, steps=9))]
    assert found == ["torn-checkpoint"] * (how == "torn")


def waiting(is_told):
    is_told.wait()


def polling(is_told):
    while not is_told.is_set():
        time.sleep(0.001)


@pytest.mark.parametrize("wait", [waiting, polling])
@pytest.mark.parametrize("starts_at", [0, 2])
@pytest.mark.parametrize("saver", [executor, new_threads])
def test_thread_that_saves_a_live_view_when_it_is_told_is_silent(saver, wait, starts_at):
    is_told, is_saved, kept = threading.Event(), threading.Event(), {}

    def serve_one():
        wait(is_told)
        torch.save(kept["state"], io.BytesIO())

    def serve():
        while not is_saved.is_set():
            serve_one()
            is_saved.set()

    def after_step(number, model):
        if number == 2:
            kept["state"] = model.state_dict()
        if number == starts_at:
            submit(serve)
            time.sleep(0.05)
        if number == 6:
            is_told.set()
            assert is_saved.wait(30)

    with saver() as submit:
        assert not bugs(train(after_step, steps=9))


@pytest.mark.parametrize("saver", ["behind another job", "in a loop of its own"])
def test_save_that_is_held_up_before_it_starts_is_torn(saver):
    pause, states, is_saved = Pause(), queue.SimpleQueue(), threading.Event()

    def serve():
        while not is_saved.is_set():
            state = states.get()
            pause.__reduce__()
            torch.save(state, io.BytesIO())
            is_saved.set()

    def after_step(number, model):
        if number == 0 and saver == "behind another job":
            pool.submit(pause.__reduce__)
        elif number == 0:
            threading.Thread(target=serve, daemon=True).start()
            time.sleep(0.05)
        elif number == 2:
            states.put(model.state_dict())
            if saver == "behind another job":
                pool.submit(serve)
            assert pause.reached.wait(30)
        elif number == 4:
            pause.over.set()
            assert is_saved.wait(30)

    with ThreadPoolExecutor(1) as pool:
        assert [each.kind for each in bugs(train(after_step, steps=7))] == ["torn-checkpoint"]


def save_that_outlasts_the_loop(change, steps=5):
    """Saves a tensor that `change` is given after each step, and returns the finding."""
    pause, average, saves = Pause(), torch.zeros(2), []

    def after_step(number, model):
        if number == 0:
            saves.append(pool.submit(torch.save, [average, pause], io.BytesIO()))
            assert pause.reached.wait(30)
        change(average, number)

    with ThreadPoolExecutor(1) as pool:
        try:
            (finding,) = bugs(train(after_step, steps))
        finally:
            pause.over.set()
    saves[0].result()
    return finding


def test_write_between_steps_that_calls_no_function_is_named():
    def change(average, number):
        if number % 3 == 0:
            average += 1  # culprit
        average.sum()

    site = save_that_outlasts_the_loop(change).sites[-1]
    assert site.role == "changed" and {(site.file, site.line)} == marked_lines(change)


@pytest.mark.parametrize("steps", [3, 20])
def test_write_that_does_not_happen_again_is_said_to_be_unseen(steps):
    traced = []

    def change(average, number):
        traced.append(sys.gettrace() is not None)
        if number == 0:
            average += 1

    finding = save_that_outlasts_the_loop(change, steps)
    assert [site.role for site in finding.sites] == ["saved"]
    assert "was not seen" in finding.evidence["notes"][0]
    assert sum(traced) == min(steps - 1, 16) and sys.gettrace() is None


def test_debuggers_trace_function_is_left_in_place():
    sys.settrace(debugger := lambda *_: None)
    try:
        report, _ = background_saver(False, fixed=False)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert [site.role for site in bugs(report)[0].sites] == ["requested", "saved"]


def test_correct_job_is_never_traced():
    tracers = set()

    def after_step(number, model):
        tracers.add(sys.gettrace())
        pool.submit(torch.save, model.state_dict(), io.BytesIO()).result()

    with ThreadPoolExecutor(1) as pool:
        assert not bugs(train(after_step)) and tracers == {None}


class OnTheCpu(Case):
    device, hidden = "cpu", 8


@each_framework
def test_tracing_for_the_write_changes_no_result(framework):
    def trained(start):
        seed()
        pause, case = Pause(), OnTheCpu(rows=8)

        def batches():
            for number in range(6):
                if number == 2:
                    pool.submit(torch.save, [case.state_dict(), pause], io.BytesIO())
                    assert pause.reached.wait(30)
                yield case.host_batch(number)

        with ThreadPoolExecutor(1) as pool:
            try:
                return start(framework, case, steps=6, loader=batches()), digest(case.state_dict())
            finally:
                pause.over.set()

    report, weights = trained(guarded)
    assert weights == trained(lambda *args, **options: run(*args, None, **options))[1]
    (finding,) = bugs(report)
    assert "/torch/optim/" in finding.sites[-1].library.file


def forked_saver(how):
    """Returns the findings, and whether the file holds the weights that were asked for."""
    context, kept = multiprocessing.get_context("fork"), {}
    pause, is_told = Pause(context.Event), how == "told later"

    def write(state):
        if is_told:
            pause.__reduce__()
        torch.save({"model": state, "pause": pause}, "saved.pt")  # culprit

    def after_step(number, model):
        if number == 0 and how != "private":
            model.share_memory()
        elif number == 1:
            state, kept["weight"] = model.state_dict(), model.weight.detach().clone()  # culprit
            for name in state if how == "copied" else ():
                state[name] = state[name].clone().share_memory_()
            kept["writer"] = context.Process(target=write, args=(state,))
            kept["writer"].start()
            assert pause.reached.wait(30)
        elif number == 2:
            if is_told:
                kept["weight"] = model.weight.detach().clone()
            pause.over.set()
            kept["writer"].join()

    found = bugs(train(after_step))
    return found, torch.equal(
        torch.load("saved.pt", weights_only=False)["model"]["weight"], kept["weight"]
    )


def test_forked_writer_of_shared_memory_is_torn():
    (finding,), is_right = in_new_process(forked_saver, "shared")
    assert not is_right and "another process" in finding.message
    assert [site.role for site in finding.sites] == ["requested", "saved", "changed"]
    assert marked_lines(forked_saver) | marked_lines(train) <= lines_of(finding)


@pytest.mark.parametrize("how", ["private", "copied", "told later"])
def test_forked_writer_that_saves_the_right_weights_is_silent(how):
    assert in_new_process(forked_saver, how) == ([], True)
