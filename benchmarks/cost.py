"""What the guard costs, as ratios to unguarded steps in the same process."""

import contextlib
import gc
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import Engine

import syncguard
from benchmarks.timing import MODELS, alone, seconds_per_step, training
from tests.cases import crashes, models
from tests.harness import FRAMEWORKS, GUARDS, QUIET, Module, bugs, lines_of, marked_lines, run

NEVER = 10**9


def _unchecked(name):
    step, batches = training(MODELS[name]())
    seconds_per_step(step, batches, 5)
    plain, guarded = [], []
    for _ in range(4):
        plain.append(seconds_per_step(step, batches, 15, warm_up=2))
        with syncguard.Guard(every_n_steps=NEVER) as guard:
            guarded.append(seconds_per_step(guard.wrap(step), batches, 15, warm_up=2))
    plain, guarded = statistics.median(plain), statistics.median(guarded)
    return f"{name}: {1e3 * plain:.1f} ms a step, {guarded / plain - 1:+.2%} with the guard"


class TinyMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
        self.net = torch.nn.Sequential(*layers).cuda()

    def batches(self, steps):
        return [(torch.randn(16, 32).pin_memory(), torch.randint(4, (16,)).pin_memory())] * steps

    def forward(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def _tiny_step_seconds(framework, guard):
    model, arrivals = TinyMLP(), []

    def batches():
        for batch in model.batches(200):
            arrivals.append(time.perf_counter())
            yield batch

    if framework == "lightning":
        callbacks = [guard] if guard else []
        pl.Trainer(devices=1, max_epochs=1, callbacks=callbacks, **QUIET).fit(
            Module(model), batches()
        )
    else:
        step, _ = training(model)
        engine = Engine(lambda engine, batch: step(batch))
        if guard:
            guard.attach(engine)
        engine.run(batches())
    return statistics.median(b - a for a, b in itertools.pairwise(arrivals))


def _tiny(framework):
    pairs = [
        [_tiny_step_seconds(framework, g) for g in (None, GUARDS[framework](every_n_steps=NEVER))]
        for _ in range(5)
    ]
    plain = statistics.median(pair[0] for pair in pairs)
    added = statistics.median(guarded - plain for plain, guarded in pairs)
    return (
        f"tiny MLP, {framework}: {1e6 * plain:.0f} us a step, {1e6 * added:+.0f} us with the guard"
    )


def _all_unchecked():
    return [*map(_tiny, FRAMEWORKS), *map(_unchecked, MODELS)]


def unchecked_steps():
    return alone(_all_unchecked)


def measure_checks(model, checks):
    """The step's seconds, each check's seconds, and the most GPU memory that checks added."""
    gc.collect()
    torch.cuda.empty_cache()
    step, batches = training(model)
    torch.cuda.reset_peak_memory_stats()
    step_seconds = seconds_per_step(step, batches, 5, warm_up=3)
    peak, spent = torch.cuda.max_memory_allocated(), [0.0]
    with syncguard.Guard(every_n_steps=2, retry_timeout_s=None) as guard:
        step = guard.wrap(step)
        for _ in range(20 * checks):
            step(next(batches))
            if guard.report.checks == len(spent):
                spent.append(guard.report._coverage.check_seconds)
            if len(spent) > checks:
                break
    seconds = [after - before for before, after in itertools.pairwise(spent)]
    return step_seconds, seconds, torch.cuda.max_memory_allocated() - peak, guard.report


def _memory(model, extra, report):
    allowed = report._coverage.snapshot_bytes + sum(each.nbytes for each in model.parameters())
    return f"{extra / 2**20:.0f} MiB extra, {extra / allowed:.2f} of the snapshot plus gradients"


CHECKED = {**MODELS, "GPT-2 with a side stream": lambda: models.GPT2WithRace(fixed=True)}


def _clean_check(name):
    model = CHECKED[name]()
    step, seconds, extra, report = measure_checks(model, 8)
    later = [each / step for each in seconds[2:]]
    return (
        f"{name}: a clean check takes {statistics.median(later):.1f} steps (the first "
        f"{seconds[0] / step:.1f}, the worst after the second {max(later):.1f}); "
        f"{_memory(model, extra, report)}; {len(bugs(report))} alarms"
    )


def _locating():
    model = models.GPT2WithRace()
    step, seconds, extra, report = measure_checks(model, 1)
    located = any(marked_lines(type(model)) <= lines_of(each) for each in bugs(report))
    return (
        f"GPT-2 with a race: {'located' if located else 'NOT LOCATED'} in {seconds[0] / step:.0f} "
        f"steps' time; {_memory(model, extra, report)}"
    )


def _all_checks():
    return [*map(_clean_check, CHECKED), _locating()]


def checks():
    return alone(_all_checks)


def _crash(framework, kind):
    case, started = kind(), []
    case.register_forward_pre_hook(lambda *_: started.append(time.perf_counter()))
    guard = GUARDS[framework]()
    with contextlib.suppress(RuntimeError):
        run(framework, case, guard)
    (finding,) = bugs(guard.report)
    return time.perf_counter() - started[-1], "retry" in finding.evidence["found_by"]


def crash_reports():
    with ThreadPoolExecutor(12) as pool:
        jobs = [(_crash, each, kind) for each in FRAMEWORKS for kind in crashes.CASES]
        seconds, retried = zip(*pool.map(lambda job: alone(*job), jobs), strict=True)
    yield (
        f"{len(jobs)} crashes, all at once: explained in {min(seconds):.0f} to "
        f"{max(seconds):.0f} s, {sum(retried)} of them with a retry that brought the fault back"
    )


def _default_options(name, minutes):
    step, batches = training(MODELS[name]())
    before = seconds_per_step(step, batches, 80, warm_up=20)
    steps, started = round(60 * minutes / before), time.perf_counter()
    with syncguard.Guard() as guard:
        seconds_per_step(guard.wrap(step), batches, steps)
    guarded = time.perf_counter() - started
    plain = (before + seconds_per_step(step, batches, 80, warm_up=2)) / 2 * steps
    report = guard.report
    return (
        f"{name}: {guarded / plain - 1:+.2%} over {steps} steps ({guarded:.0f} s) with set-up; "
        f"{report.checks} checks, {report._coverage.probes} probes, {len(bugs(report))} alarms"
    )


def default_options(minutes):
    return (alone(_default_options, name, minutes) for name in MODELS)
