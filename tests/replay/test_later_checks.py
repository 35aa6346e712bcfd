"""After the early checks, a step in which nothing can race is mostly replayed only once."""

import itertools
import warnings

import pytest
import torch

import syncguard


def replays_before_each_step(steps, on_call=lambda number: None):
    calls = []

    def step(number):
        calls.append(syncguard.is_replaying())
        on_call(number)
        return torch.ones(2) * number

    with syncguard.Guard(every_n_steps=1, exclude=[calls, on_call]) as guard:
        guarded_step = guard.wrap(step)
        for number in range(steps):
            guarded_step(number)
    assert guard.report.checks == steps
    return [len(list(run)) for is_replay, run in itertools.groupby(calls) if is_replay]


def test_early_checks_and_every_fourth_run_the_step_twice():
    assert replays_before_each_step(8)[1:] == [2, 2, 1, 1, 1, 2, 1]


def test_warning_that_first_comes_in_a_later_check_is_not_lost():
    warned = []

    def warn_at_the_fifth(number):
        if number == 4 and not warned:
            warned.append(True)
            warnings.warn("said only one time", stacklevel=1)

    with pytest.warns(UserWarning, match="said only one time") as seen:
        replays_before_each_step(5, warn_at_the_fifth)
    assert sum("only one time" in str(warning.message) for warning in seen) == 1
