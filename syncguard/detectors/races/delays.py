"""Where to delay: one plan for each stream that could lose a race."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from syncguard.replay.plan import QUEUE_DEPTH, Launch, Plan, Trace, Work

SHORTEST_S = 0.01
LOCATING_S = 0.025
"""The shortest while a race is located, where one delay that runs out misleads the search."""
_LONGEST_S = 2.0
_BRIEF_S = 0.002
_FULL_DELAYS_S = 0.16  # a replay's allowance for delays of the full length, if two fit in it
_MAX_BRIEF = 50
_FEW_LAUNCHES = 16
_LONG_STEP = 256  # launches
_NEAR_LAUNCHES, _FAR_EVERY = 2048, 4
RUNS_BESIDE_HOST = (Work.UPLOAD, Work.DOWNLOAD, Work.GRAPH)


def delay_length(normal: Trace, turn: int) -> float:
    """Long enough for the overtaker to get there: the host, or with two streams the GPU too.

    In a step of very many launches, only the first turn and every fourth wait for a distant one.
    """
    seconds = normal.seconds if len(normal.handles) > 1 else normal.host_seconds
    if turn % _FAR_EVERY and len(normal.launches) > _NEAR_LAUNCHES:
        seconds *= _NEAR_LAUNCHES / len(normal.launches)
    return min(max(1.25 * seconds, SHORTEST_S), _LONGEST_S)


def delayed_plans(
    trace: Trace,
    seconds: float,
    turn: int,
    sees_all: bool = True,
    is_batch: Callable[[int], bool] = lambda address: False,
    late_lines: Collection[Hashable] = (),
) -> list[Plan]:
    """A stream is delayed wherever the others may have caught up with it, and before copies.

    Where those places are too many, `turn` moves the long delays among them from check to check.
    With one stream only its copies can race, unless operators may hide other streams. Uploads of
    a batch that the step only reads cannot. `late_lines`, which a recording suspects, come first.
    """
    alone = sees_all and len(trace.handles) == 1
    plans = []
    for stream in range(len(trace.handles)):
        own = [(i, launch) for i, launch in enumerate(trace.launches) if launch.stream == stream]
        places = [
            index
            for index, launch in own
            if (launch.work in RUNS_BESIDE_HOST and not is_batch(launch.source))
            or (launch.fresh and not alone)
        ]
        full = max(2, int(_FULL_DELAYS_S / seconds))
        first = turn * full % len(places) if places else 0
        suspected = {each.place: i for i, each in reversed(own) if each.place in late_lines}
        first_of_all = sorted(suspected.values())[: full // 2]
        rotated = list(dict.fromkeys([*first_of_all, *places[first:], *places[:first]]))
        # Events that C++ code records go unseen, so a little-used stream is delayed throughout.
        everywhere = [index for index, _ in own] if len(own) <= _FEW_LAUNCHES and not alone else []
        brief = dict.fromkeys([*everywhere, *rotated[full : full + _MAX_BRIEF]], _BRIEF_S)
        if rotated:
            long = {
                index: min(seconds, _until_queue_is_full(own, index)) for index in rotated[:full]
            }
            plans.append(Plan(delays=brief | long))
    return plans


def lines_delayed(plan: Plan, trace: Trace) -> set[Hashable]:
    """Returns the lines before which a plan puts a delay of the full length."""
    return {trace.launches[index].place for index, each in plan.delays.items() if each > _BRIEF_S}


def _until_queue_is_full(own: list[tuple[int, Launch]], delayed: int) -> float:
    """From then on the host waits too, so nothing more can overtake."""
    first = bisect.bisect_left(own, delayed, key=operator.itemgetter(0))
    if first + QUEUE_DEPTH >= len(own):
        return math.inf
    return SHORTEST_S + own[first + QUEUE_DEPTH][1].time - own[first][1].time


def stretched(plan: Plan, factor: float) -> Plan:
    return replace(plan, delays={index: factor * each for index, each in plan.delays.items()})


def shortened(plan: Plan, synchronized: Trace) -> Plan:
    """A delay need not outlast the window, which took no less in the synchronized replay.

    A short step has little to gain, and keeps its margin against a GPU that others are using.
    """
    launches, last = synchronized.launches, plan.end // 2 + 1
    if plan.line is not None or len(launches) < _LONG_STEP or not plan.start < last < len(launches):
        return plan
    enough = LOCATING_S + 1.25 * (launches[last].time - launches[plan.start].time)
    return replace(plan, delays={index: min(each, enough) for index, each in plan.delays.items()})
