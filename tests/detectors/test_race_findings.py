"""The fix that a race's finding gives, whichever way the race was found."""

import pytest

from syncguard.detectors.races.builder import LocatedRace, RaceSide, lane_of
from syncguard.findings import Frame

WAIT = "train.py:1 and train.py:2:\ntorch.cuda.default_stream().wait_stream(side_stream_1)"


def fix_of(late, early, kind="stream-race", **facts):
    """`late` and `early` are the numbers of the two streams."""
    sides = (
        RaceSide((Frame("train.py", line, "step"),), lane_of(stream), stream)
        for line, stream in ((1, late), (2, early))
    )
    return LocatedRace(kind, *sides, **facts).finding({}).fix


@pytest.mark.parametrize(
    ("streams", "facts", "ending"),
    [
        ((1, 0), {}, f"Between {WAIT}"),
        ((1, 0), {"follows_event": True}, "record it after that line."),
        ((1, 0), {"reuses_memory": True}, "tensor.record_stream(side_stream_1)"),
        ((1, 0), {"reuses_memory": True, "is_fixed_by_wait": True}, f"Or, between {WAIT}"),
        ((0, 0), {}, "synchronize() just before it."),
        ((0, None), {}, "synchronize() just before it."),
        ((None, 0), {}, "train.py:1 must make the current stream wait_stream for its own."),
    ],
)
def test_fix_for_a_race_between_streams(streams, facts, ending):
    assert fix_of(*streams, **facts).endswith(ending)


@pytest.mark.parametrize("is_graph", [False, True])
def test_graph_has_no_non_blocking_to_drop(is_graph):
    fix = fix_of(0, 0, "early-host-read", is_graph=is_graph)
    assert fix.startswith("Drop non_blocking=True at train.py:1.") != is_graph
