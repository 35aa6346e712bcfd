"""The positions of many ranks, made from plain records."""

from syncguard.base.torch_private import FlightRecord
from syncguard.detectors.ranks.position import WAITING, Position, PositionBuilder, Progress


def record(number, operator, line, is_done=True):
    frames = [("train.py", line, "step")]
    return FlightRecord("gloo 0", number, operator, [[4]], "float", frames, number, is_done)


def position_of(rank, size, records):
    position = Position(rank, size, 0.0, 1.0, WAITING)
    marks = [(number, Progress("train", 1, number // 8, True)) for number in range(0, 4096, 8)]
    PositionBuilder(position, ()).add(records, {"gloo 0": "world"}, marks, [])
    return position


def many_ranks(size, odd, length):
    """As JSON. All wait in a reduction after `length` collectives, and `odd` in a barrier."""
    common = [record(number, "all_reduce", 10 + number % 8) for number in range(1, length)]
    kinds = [
        position_of(0, size, [*common, record(length, operator, line, is_done=False)])
        for operator, line in (("all_reduce", 10), ("barrier", 40))
    ]
    for rank in range(size):
        kinds[rank in odd].rank = rank
        yield kinds[rank in odd].to_json()
