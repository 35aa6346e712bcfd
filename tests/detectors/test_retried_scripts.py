"""A retry brings back what a training script defines, though it cannot import the script."""

import json
from pathlib import Path

import pytest

from tests.processes import forked_python

SCRIPT = """
import functools, json, math, sys
from math import sqrt
from sys import exit

import numpy as np
import torch

import syncguard

SPOILT = -1.0 if sys.argv[1] == "bug" else 1.0
multiply, add = torch.ops.aten.mul.Tensor, torch.ops.aten.add
library = torch.library.Library("scripts_own", "DEF")
library.define("unused(Tensor x) -> Tensor")
unused = [torch.ops.scripts_own.unused, np.frompyfunc(lambda x: x, 1, 1)]
sys.exit = lambda code: exit(code)
math.sqrt = lambda x: sqrt(x)


@functools.cache
def mask(width):
    return torch.ones(1) if width == 1 else torch.cat([mask(width - 1), mask(1)])


@torch.jit.script
def fused(x):
    return x.log() + 1  # culprit


class Model(torch.nn.Linear):
    @functools.lru_cache(maxsize=2)
    def scale(self, width):
        return sqrt(width)

    def forward(self, x):
        if not unused:
            exit(1)
        return super().forward(fused(add(multiply(x, mask(4)), 0) * self.scale(4)))


model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def step(x):
    optimizer.zero_grad()
    (loss := model(x).sum()).backward()
    optimizer.step()
    return loss.item()


with syncguard.Guard() as guard:
    guarded = guard.wrap(step)
    for number in range(12):
        guarded(torch.full([4], SPOILT if number == 10 else 1.0))
found = [[(site.operation, site.line) for site in each.sites] for each in guard.report.findings]
print(json.dumps({"found": found, "checks": guard.report.checks}))
"""
CULPRIT = next(number for number, line in enumerate(SCRIPT.split("\n"), 1) if "# culprit" in line)


@pytest.mark.parametrize(("variant", "found"), [("bug", [[["log", CULPRIT]]]), ("twin", [])])
def test_nan_behind_cached_scripted_and_patched_functions(variant, found):
    Path("train.py").write_text(SCRIPT)
    done = forked_python("train.py", variant)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"found": found, "checks": 3}, done.stderr
