"""A background thread saves a checkpoint while training goes on. Events, not sleeps, order them."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import syncguard
from tests.harness import bugs, lines_of, marked_lines


class Pause:
    """Holds up the save that pickles it until training has gone on."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __reduce__(self):
        self.reached.set()
        assert self.over.wait(30)
        return int, ()


def train(after_step, **options):
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    with syncguard.Guard(every_n_steps=100, **options) as guard:
        guarded = guard.wrap(step)
        for number in range(4):
            guarded(torch.ones(3, 4))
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
    return report, torch.equal(saved["model"]["weight"], kept["weight"])


@pytest.mark.parametrize("starts_late", [False, True])
def test_torn_checkpoint_names_the_request_and_the_save(starts_late):
    report, is_right = background_saver(starts_late, fixed=False)
    (finding,) = bugs(report)
    assert not is_right and finding.kind == "torn-checkpoint"
    assert [site.role for site in finding.sites] == ["requested", "saved"]
    assert marked_lines(background_saver) <= lines_of(finding)
    assert finding.evidence["values"] == ["model.weight", "model.bias"]


@pytest.mark.parametrize("starts_late", [False, True])
def test_saving_a_copy_is_silent(starts_late):
    report, is_right = background_saver(starts_late, fixed=True)
    assert is_right and not bugs(report)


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
