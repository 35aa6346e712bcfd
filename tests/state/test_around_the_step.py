"""A check leaves alone what the loop has made around its step, and what libraries keep."""

import contextlib
import importlib
import io
import os
import random
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.tensorboard import SummaryWriter

import syncguard
from tests.harness import bugs, digest, generator_states, seed
from tests.variants import full

STEPS = 4


@contextlib.contextmanager
def installed(source):
    """Yields the name of a library that has not been imported yet."""
    (folder := Path("site-packages").absolute()).mkdir(exist_ok=True)
    (folder / "library.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield "library"
    sys.modules.pop("library", None)


def trained(model, losses):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


# Each job takes a function that wraps its step, and returns its results.
def graph_of_the_loop(wrap, names_the_encoder=True):
    encoder, kept = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}
    kept["encoder"] = encoder if names_the_encoder else None
    step = wrap(lambda inputs: (inputs * kept["context"]).sum().backward())
    for inputs in torch.randn(STEPS, 4):
        kept["context"] = encoder(inputs)
        step(inputs)
    return [each.grad for each in encoder.parameters()]


def graph_to_unnamed_weights(wrap):
    return graph_of_the_loop(wrap, names_the_encoder=False)


def graph_that_is_found_late(wrap):
    encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with installed("context = None\ndef backward(): context.sum().backward()") as name:
        library = importlib.import_module(name)
        step = wrap(lambda: (encoder, library.backward())[1])
        for inputs in torch.randn(STEPS, 4):
            library.context = encoder(inputs)
            step()
    return [each.grad for each in encoder.parameters()]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.factor = 2
        return 2 * values

    @staticmethod
    def backward(context, gradient):
        return gradient * vars(context).pop("factor")


def graph_with_a_custom_function(wrap):
    weight, kept = torch.ones(4, requires_grad=True), {}
    step = wrap(lambda: (kept["context"] * weight).sum().backward())
    for _ in range(STEPS):
        kept["context"] = Doubled.apply(weight)
        step()
    return weight.grad


def graph_that_retains_a_gradient(wrap):
    weight, kept, gradients = torch.ones(4, requires_grad=True), {}, []
    step = wrap(lambda: (kept["context"] * weight).sum().backward())
    for _ in range(STEPS):
        (hidden := 2 * weight).retain_grad()
        kept["context"] = hidden.tanh()
        step()
        gradients.append(hidden.grad)
    return gradients


def inner_steps_of_meta_learning(wrap):
    weight = torch.ones(4, requires_grad=True)
    kept = {"fast": 2 * weight}

    def step():
        (gradient,) = torch.autograd.grad(
            kept["fast"].pow(3).sum(), kept["fast"], create_graph=True
        )
        kept["fast"] = kept["fast"] - 0.01 * gradient

    step = wrap(step)
    for _ in range(STEPS):
        step()
    return torch.autograd.grad(kept["fast"].sum(), weight)


def autocast_around_each_step(wrap):
    model = nn.Linear(64, 64)

    def step(inputs):
        penalty = model.weight.abs().sum() / 7 + model.weight.square().sum() / 3
        return penalty + model(inputs).square().mean()

    return trained(model, map(torch.autocast("cpu")(wrap(step)), torch.randn(STEPS, 4, 64)))


def autocast_around_several_steps(wrap, square=torch.square):
    model = nn.Linear(8, 8)
    step = wrap(lambda inputs: square(model(inputs)).mean())

    def loss(views):
        with torch.autocast("cpu"):
            return sum(map(step, views))

    return trained(model, map(loss, torch.randn(2, STEPS // 2, 4, 8)))


def autocast_around_compiled_steps(wrap):
    return autocast_around_several_steps(wrap, torch.compile(lambda x: x * x, backend="eager"))


def autocast_around_the_loop(wrap):
    model = nn.Linear(8, 8)

    def step(inputs):
        trained(model, [model(inputs).square().mean()])
        torch.clear_autocast_cache()
        return model(inputs).detach()

    with torch.autocast("cpu"):
        return list(map(wrap(step), torch.randn(STEPS, 4, 8)))


def cached_parametrization(wrap):
    model = parametrizations.spectral_norm(nn.Linear(8, 8))
    step = wrap(lambda inputs: model(inputs).square().mean())
    return trained(model, map(parametrize.cached()(step), torch.randn(STEPS, 4, 8)))


def mode_around_the_loop(wrap):
    with FlopCounterMode(display=False) as counter:
        list(map(wrap(nn.Linear(8, 8).forward), torch.randn(STEPS, 4, 8)))
    return counter.get_total_flops()


def switches_that_each_step_flips(wrap):
    def step():
        seen = torch.backends.mkldnn.enabled, torch.backends.cuda.math_sdp_enabled()
        flushes = torch.tensor(1e-40).mul(1).item() == 0
        torch.backends.mkldnn.enabled = not seen[0]
        torch.backends.cuda.enable_math_sdp(not seen[1])
        torch.set_flush_denormal(not flushes)
        return *seen, flushes

    step = wrap(step)
    return [step() for _ in range(STEPS)]


def import_that_draws(wrap):
    with installed("import random\nrandom.random()") as name:
        step = wrap(lambda number: (number == 1 and importlib.import_module(name), random.random()))
        return [step(number)[1] for number in range(STEPS)]


def import_that_fails(wrap):
    def step():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)

    with installed("raise ImportError") as name:
        step = wrap(step)
        return [step() for _ in range(STEPS)]


def cache_of_a_library(wrap, made="torch.zeros(size)", use=lambda each: each.add_(1).sum()):
    source = f"import functools, torch\n@functools.cache\ndef of(size): return {made}"
    with installed(source) as name:
        library = importlib.import_module(name)
        return list(map(wrap(lambda size: use(library.of(size))), (1, 1, 2, 2)))


def cached_draw_of_a_library(wrap):
    return cache_of_a_library(wrap, "torch.randn(size)")


def cached_generator_of_a_library(wrap):
    made = "torch.Generator().manual_seed(size)"
    return cache_of_a_library(wrap, made, lambda each: torch.rand(1, generator=each))


VOCABULARY = """
import functools

class Vocabulary:
    def __init__(self):
        self.words = []

    @functools.lru_cache(64)
    def index(self, word):
        self.words.append(word)
        return len(self.words)
"""


def cached_method_of_a_library(wrap):
    with installed(VOCABULARY) as name:
        vocabulary = importlib.import_module(name).Vocabulary()
        return list(map(wrap(lambda word: vocabulary.index(word)), "abac")), vocabulary.words


def logger_with_a_counter(wrap):
    class Writer(SummaryWriter):
        count = 0

        def scalar(self, value):
            self.count += 1
            self.add_scalar("loss", value, self.count)

    with Writer("board") as writer:
        list(map(wrap(writer.scalar), range(STEPS)))
    return writer.count


WRITER = """
from torch.utils.tensorboard import SummaryWriter

class Writer(SummaryWriter):
    count = 0

    def scalar(self, value):
        self.count += 1
"""


def logger_of_a_library(wrap):
    with installed(WRITER) as name, importlib.import_module(name).Writer("board") as writer:
        list(map(wrap(lambda value: writer.scalar(value)), range(STEPS)))
    return writer.count


def console_that_the_step_exports(wrap):
    console, texts = Console(record=True, file=io.StringIO()), []
    step = wrap(lambda: console.export_text())
    for number in range(STEPS):
        console.print(number)
        texts.append(step())
    return texts


def thread_with_a_list(wrap):
    class Meter(threading.Thread):
        def __init__(self):
            super().__init__()
            self.rows, self.data, self.done = [], iter("unread"), threading.Event()

        def run(self):
            self.done.wait(30)

    (meter := Meter()).start()
    list(map(wrap(lambda values: meter.rows.append(values.data)), torch.ones(STEPS)))
    meter.done.set()
    return meter.rows


def table_and_console(wrap):
    table, console = Table("number"), Console(record=True, file=io.StringIO())

    def step(number):
        table.add_row(str(number))
        console.print(number)

    list(map(wrap(step), range(STEPS)))
    return table.row_count, console.export_text(), console.file.getvalue()


def line_of_a_plot(wrap):
    figure = pytest.importorskip("matplotlib.figure").Figure()

    (line,) = figure.subplots().plot([], [])
    list(map(wrap(lambda x: line.set_xdata([*line.get_xdata(), x])), range(STEPS)))
    return line.get_xdata()


class Clip:
    """A batch that owns a file."""

    def __init__(self, number):
        self.path, self.frames = Path(f"clip{number}"), torch.ones(2)
        self.path.write_text(str(number))

    def to(self, device):
        return self

    def __del__(self):
        os.remove(self.path)


def batch_with_a_finalizer(wrap):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(clip):
        optimizer.zero_grad()
        model(clip.frames.add_(1)).sum().backward()
        return clip.path.read_text(), clip.frames.sum()

    return list(map(wrap(step), map(Clip, range(STEPS))))


def copy_of_the_warning_filters(wrap):
    """scikit-learn makes one for each parallel task."""

    def step():
        texts = (rule[1] for rule in warnings.filters if not isinstance(rule[1], str | None))
        return all(isinstance(text.pattern, str) for text in texts)

    step = wrap(step)
    return [step() for _ in range(STEPS)]


def context_manager_as_a_decorator(wrap):
    @contextlib.contextmanager
    def counting():
        yield calls.append(1)

    calls = []
    step = wrap(counting()(lambda: len(vars(Clip))))
    return [step() for _ in range(STEPS)], calls


@pytest.mark.parametrize(
    ("job", "checks"),
    [
        (graph_of_the_loop, STEPS),
        (graph_to_unnamed_weights, 0),
        (graph_that_is_found_late, STEPS),
        (graph_with_a_custom_function, 0),
        (graph_that_retains_a_gradient, 0),
        (inner_steps_of_meta_learning, STEPS),
        (autocast_around_each_step, STEPS),
        (autocast_around_several_steps, STEPS),
        (autocast_around_compiled_steps, 0),
        (autocast_around_the_loop, STEPS),
        (cached_parametrization, STEPS),
        (mode_around_the_loop, STEPS),
        (switches_that_each_step_flips, STEPS),
        (import_that_draws, STEPS - 1),
        (cache_of_a_library, STEPS),
        (cached_draw_of_a_library, STEPS - 2),
        (cached_generator_of_a_library, STEPS),
        (cached_method_of_a_library, STEPS),
        (import_that_fails, STEPS - 1),
        (logger_with_a_counter, STEPS),
        (logger_of_a_library, STEPS),
        (console_that_the_step_exports, 0),
        (thread_with_a_list, STEPS),
        (table_and_console, STEPS),
        full(line_of_a_plot, 0),
        (batch_with_a_finalizer, STEPS),
        (copy_of_the_warning_filters, STEPS),
        (context_manager_as_a_decorator, STEPS),
    ],
)
def test_job_is_unchanged(job, checks):
    def results(wrap):
        seed()
        return digest((job(wrap), generator_states()))

    expected = results(lambda step: step)
    with syncguard.Guard(every_n_steps=1) as guard:
        assert results(guard.wrap) == expected
    report = guard.report
    assert report.checks == checks and not (bugs(report) or report._coverage.stood_down), report


def test_weights_behind_an_earlier_graph_can_be_watched():
    encoder, kept = nn.Linear(4, 4), {}
    kept["context"] = encoder(torch.ones(4))
    assert syncguard.check(lambda: kept["context"].sum().backward(), watch=[encoder]).checks
    assert encoder.weight.grad is None
