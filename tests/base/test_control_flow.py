"""Whether a program is still inside the plain loop from which it started a step."""

import sys

import pytest

from syncguard.base import stacks
from syncguard.base.control_flow import PlainLoops

PROGRAMS = {
    "for": "for _ in range(2):\n  step()\n  inside()\noutside()",
    "while": "n = 2\nwhile n:\n  step()\n  n -= 1\n  if n:\n    inside()\noutside()",
    "epochs": "for _ in range(2):\n  for _ in range(2):\n    step()\n  inside()\noutside()",
    "break": "while True:\n  step()\n  inside()\n  if len(seen) > 1:\n    outside()\n    break",
    "helper": "def one():\n  step()\nfor _ in range(2):\n  one()\n  inside()\noutside()",
    "sweep": "def fit():\n  for _ in 0, 1:\n    step()\nfor _ in 0, 1:\n  fit()\n  outside()",
    "generator": "def feed():\n  for _ in range(2):\n    yield step()\n"
    "for _ in feed():\n  inside()\noutside()",
    "after a handler": "try:\n  int()\nexcept OSError:\n  pass\n"
    "for _ in range(2):\n  step()\n  inside()\nfor _ in range(2):\n  outside()",
    "no loop": "step()\noutside()",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_loop_is_running_only_while_it_can_come_back_to_its_step(name):
    def look(expected):
        seen.append(loops.are_running_in(stacks.all_frames(sys._getframe())) == expected)

    loops, seen = PlainLoops(), []
    names = {"inside": lambda: look(True), "outside": lambda: look(False), "seen": seen}
    exec(PROGRAMS[name], {**names, "step": lambda: loops.note(sys._getframe(1))})
    assert seen and all(seen), seen
