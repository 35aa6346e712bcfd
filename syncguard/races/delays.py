"""Where to delay: one plan for each stream that could lose a race."""

from __future__ import annotations

from collections.abc import Callable

from syncguard.device.plans import Plan, Trace, Work

SHORTEST_S = 0.01
_LONGEST_S = 2.0
_BRIEF_S = 0.002
_FULL_DELAYS_S = 0.16  # a replay's allowance for delays of the full length, if two fit in it
_MOST_BRIEF = 50
_FEW_LAUNCHES = 16
RUNS_BESIDE_HOST = (Work.UPLOAD, Work.DOWNLOAD, Work.GRAPH)


def delay_length(normal: Trace) -> float:
    """Long enough for the overtaker to get there: the host, or with two streams the GPU too."""
    seconds = normal.seconds if len(normal.handles) > 1 else normal.host_seconds
    return min(max(1.25 * seconds, SHORTEST_S), _LONGEST_S)


def delayed_plans(
    trace: Trace,
    seconds: float,
    turn: int,
    sees_all: bool = True,
    is_batch: Callable[[int], bool] = lambda address: False,
) -> list[Plan]:
    """A stream is held wherever the others may have caught up with it, and before copies.

    Where those places are too many, `turn` moves the long delays among them from check to check.
    With one stream only its copies can race, unless operators may hide other streams. Uploads of
    a batch that the step only reads cannot: the loader has probes of its own.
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
        rotated = places[first:] + places[:first]
        # Events that C++ code records go unseen, so a stream with little on it is held throughout.
        everywhere = [index for index, _ in own] if len(own) <= _FEW_LAUNCHES and not alone else []
        brief = dict.fromkeys([*everywhere, *rotated[full : full + _MOST_BRIEF]], _BRIEF_S)
        if places:
            plans.append(Plan(delays=brief | dict.fromkeys(rotated[:full], seconds)))
    return plans


def stretched(plan: Plan, factor: float) -> Plan:
    return Plan(delays={index: factor * seconds for index, seconds in plan.delays.items()})
