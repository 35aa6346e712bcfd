"""Chooses where to delay, with one plan for each stream that could lose a race."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from syncguard.replay.plan import QUEUE_DEPTH, Launch, Plan, Trace, Work

SHORTEST_S = 0.01
LOCATING_S = 0.025
"""A plan's longest delay lasts at least this many seconds while a race is located, since one that
runs out misleads the search.
"""
_LONGEST_S = 2.0
_BRIEF_S = 0.002
_FULL_DELAYS_S = 0.16
"""This is the total time, in seconds, that one replay may spend on full-length delays. Two such
delays are allowed even if they take longer.

A larger total would try more places in one check, and make each check slower.
"""
_MAX_BRIEF = 50
_FEW_LAUNCHES = 16
_LAUNCHES_OF_A_LONG_STEP = 256
_NEAR_LAUNCHES, _FAR_EVERY = 2048, 4
RUNS_BESIDE_HOST = (Work.UPLOAD, Work.DOWNLOAD, Work.GRAPH)


def delay_length(normal: Trace, turn: int) -> float:
    """Return how many seconds a delay must last for other work to overtake the delayed launch.

    That work is the host's, or with several streams the GPU's too. In a step of very many launches,
    only every fourth `turn`, from the first on, waits for work that is far ahead in the step.
    """
    seconds = normal.seconds if len(normal.handles) > 1 else normal.host_seconds
    if turn % _FAR_EVERY and len(normal.launches) > _NEAR_LAUNCHES:
        seconds *= _NEAR_LAUNCHES / len(normal.launches)
    return min(max(1.25 * seconds, SHORTEST_S), _LONGEST_S)


def runs_beside_host(launch: Launch, is_batch: Callable[[int], bool]) -> bool:
    """Return whether a launch is a host-device copy or a CUDA graph that the host could overtake.

    An upload that only reads the batch does not count.
    """
    return launch.work in RUNS_BESIDE_HOST and not is_batch(launch.source)


def delayed_plans(
    trace: Trace,
    seconds: float,
    turn: int,
    sees_all: bool = True,
    is_batch: Callable[[int], bool] = lambda address: False,
    late_lines: Collection[Hashable] = (),
) -> list[Plan]:
    """Return a plan for each stream that has a launch which a delay could make late.

    A stream is delayed wherever the others may have caught up with it, and before copies. With one
    stream only its copies can race.

    Args:
        trace: The launches of a replay.
        seconds: The length of a full delay.
        turn: Where the places are too many, this moves the full delays among them.
        sees_all: False if operators may hide other streams.
        is_batch: It says whether an upload reads a part of the batch that the step never writes.
            Such an upload cannot race.
        late_lines: The lines that a recording suspects, which come first.
    """
    alone = sees_all and len(trace.handles) == 1
    plans = []
    for stream in range(len(trace.handles)):
        own = [(i, launch) for i, launch in enumerate(trace.launches) if launch.stream == stream]
        places = [
            index
            for index, launch in own
            if runs_beside_host(launch, is_batch) or (launch.fresh and not alone)
        ]
        full = max(2, int(_FULL_DELAYS_S / seconds))
        first = turn * full % len(places) if places else 0
        suspected = {launch.place: i for i, launch in reversed(own) if launch.place in late_lines}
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


def fully_delayed(plan: Plan) -> set[int]:
    """Return the launches before which a plan puts a delay of the full length."""
    return {index for index, seconds in plan.delays.items() if seconds > _BRIEF_S}


def _until_queue_is_full(own: list[tuple[int, Launch]], delayed: int) -> float:
    """Return the seconds after which a delay fills the stream's launch queue, or infinity.

    A full queue blocks the host too, so a longer delay lets nothing more overtake.
    """
    first = bisect.bisect_left(own, delayed, key=operator.itemgetter(0))
    if first + QUEUE_DEPTH >= len(own):
        return math.inf
    return SHORTEST_S + own[first + QUEUE_DEPTH][1].time - own[first][1].time


def stretched(plan: Plan, factor: float) -> Plan:
    return replace(plan, delays={index: factor * delay for index, delay in plan.delays.items()})


def shortened(plan: Plan, synchronized: Trace, margin: float = 1) -> Plan:
    """Return a plan with its delays cut to a little more than the duration of its window.

    That duration is taken from the synchronized replay, in which the window takes no less time. The
    plan of a short step is left alone: it has little to gain, and needs its margin against a GPU
    that others are using.
    """
    launches, last = synchronized.launches, plan.end // 2 + 1
    is_long = len(launches) >= _LAUNCHES_OF_A_LONG_STEP
    if plan.line is not None or not is_long or not plan.start < last < len(launches):
        return plan
    enough = margin * (LOCATING_S + 1.25 * (launches[last].time - launches[plan.start].time))
    return replace(plan, delays={i: min(delay, enough) for i, delay in plan.delays.items()})
