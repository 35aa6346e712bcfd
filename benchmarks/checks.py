"""The time and the GPU memory that one check takes."""

import gc
import itertools
import statistics
from dataclasses import dataclass

import torch

import syncguard
from benchmarks.timing import MODELS, alone, seconds_per_step, training
from syncguard.base.torch_private import memory_segments
from tests.cases import models
from tests.harness import bugs, lines_of, marked_lines

CHECKED = {
    **MODELS,
    "ResNet-50 with its batch on the GPU": models.ResNet50OnDevice,
    "GPT-2 with hook buffers": lambda: models.with_hook_buffers(models.GPT2()),
    "GPT-2 with a 2 GiB constant": lambda: models.with_constant(models.GPT2(), 2),
    "GPT-2 with a side stream": lambda: models.GPT2WithRace(fixed=True),
}
RACING = {
    "GPT-2 with a race": models.GPT2WithRace,
    "GPT-2 with a race and hook buffers": lambda: models.with_hook_buffers(models.GPT2WithRace()),
}


@dataclass
class Measured:
    step_seconds: float
    check_seconds: list[float]
    extra_bytes: int
    """The rise in peak allocated memory."""
    gradient_bytes: int
    report: syncguard.Report

    @property
    def memory(self):
        snapshot = self.report._coverage.snapshot_bytes
        share = self.extra_bytes / (snapshot + self.gradient_bytes)
        return (
            f"{self.extra_bytes / 2**20:.0f} MiB extra, {share:.3f} of the snapshot "
            f"({snapshot / 2**20:.0f} MiB) plus gradients ({self.gradient_bytes / 2**20:.0f} MiB)"
        )


def free_memory():
    while gc.collect():
        pass
    torch.cuda.empty_cache()


def _gradient_bytes(model):
    """As the allocator counts them, like the other figures. It rounds blocks up."""
    addresses = {each.grad.data_ptr() for each in model.parameters()}
    blocks = (block for segment in memory_segments() for block in segment["blocks"])
    return sum(block["size"] for block in blocks if block["address"] in addresses)


def measure_checks(model, checks):
    free_memory()
    step, batches = training(model)
    torch.cuda.reset_peak_memory_stats()
    step_seconds = seconds_per_step(step, batches, 5, warm_up=3)
    peak, spent, gradients = torch.cuda.max_memory_allocated(), [0.0], 0
    with syncguard.Guard(every_n_steps=2, retry_timeout_s=None) as guard:
        step = guard.wrap(step)
        for _ in range(20 * checks):
            gradients = max(gradients, _gradient_bytes(model))
            step(next(batches))
            if guard.report.checks == len(spent):
                spent.append(guard.report._coverage.check_seconds)
            if len(spent) > checks:
                break
    seconds = [after - before for before, after in itertools.pairwise(spent)]
    extra = torch.cuda.max_memory_allocated() - peak
    return Measured(step_seconds, seconds, extra, gradients, guard.report)


def _clean_check(name):
    measured = measure_checks(CHECKED[name](), 8)
    first, _, *later = (each / measured.step_seconds for each in measured.check_seconds)
    return (
        f"{name}: a clean check takes {statistics.median(later):.1f} steps (the first "
        f"{first:.1f}, the worst after the second {max(later):.1f}); "
        f"{measured.memory}; {len(bugs(measured.report))} alarms"
    )


def _locating(name):
    measured = measure_checks(RACING[name](), 1)
    marked = marked_lines(models.GPT2WithRace)
    located = any(marked <= lines_of(each) for each in bugs(measured.report))
    return (
        f"{name}: {'located' if located else 'NOT LOCATED'} in "
        f"{measured.check_seconds[0] / measured.step_seconds:.0f} steps' time; {measured.memory}"
    )


def checks():
    yield from (alone(_clean_check, name) for name in CHECKED)
    yield from (alone(_locating, name) for name in RACING)
