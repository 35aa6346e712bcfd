"""Finds races inside a step."""

from __future__ import annotations

from syncguard.cuda import streams, zero_free_memory
from syncguard.detectors.races.search import RaceHistory, Search
from syncguard.replay.plan import Trace, Work
from syncguard.runtime.detector import CheckContext, ReplayAnalysis
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import AnalysisResult

_RACES_IN_A_SINGLE_CHECK = 3


def race_history(loop: LoopState) -> RaceHistory:
    return RaceHistory(loop.noise)


class RaceDetector(ReplayAnalysis):
    """This analysis searches a check's replays for a race. A second race waits for the next check.

    A check with no real steps after it, on a single rank, looks for up to three.
    """

    name = "race checks"

    def run(self, check: CheckContext) -> AnalysisResult:
        loop, hints = check.loop, check.hints
        history = loop.memory(race_history)
        history.is_unsafe_to_delay |= hints.is_unsafe_to_delay
        unconfirmed = history.unconfirmed
        is_single = not loop.adapter.has_real_steps and loop.coordinator.size == 1
        for _ in range(_RACES_IN_A_SINGLE_CHECK if is_single else 1):
            search = Search(check.replayer, history, check.options.provoke, hints)
            finding = search.run()
            check.latest_normal, check.reference = search.normal, search.reference
            if finding is None:
                break
            check.results.append(AnalysisResult((finding,)))
        return AnalysisResult(
            not_checked=_blind_spots(check, search.reference.trace),
            unconfirmed=history.unconfirmed - unconfirmed,
            harmless_lines=frozenset(history.harmless_lines),
        )


def _blind_spots(check: CheckContext, synchronized: Trace) -> tuple[str, ...]:
    trace, queues = check.normal().trace, streams.work_queues()
    if not trace.launches or streams.launches_block():
        return ()
    spots = {
        "launches inside compiled code and custom kernels (CUPTI was not free)": (
            check.replayer.method == "operators"
        ),
        "launches inside CUDA graphs": any(each.work is Work.GRAPH for each in trace.launches),
        "races between streams that share a work queue (the step has more streams than "
        f"CUDA_DEVICE_MAX_CONNECTIONS, which is {queues})": len(trace.handles) > queues,
        "races with a kernel that seems to wait for a later launch": synchronized.left_running,
        "races that need a delay (one could give a custom or compiled kernel a bad index)": (
            check.hints.is_unsafe_to_delay
        ),
        "races that need a delay to show (provoke=False)": not check.options.provoke,
        "races hidden by stale memory (this allocator's free memory cannot be zeroed)": (
            not zero_free_memory.is_possible()
        ),
    }
    return tuple(spot for spot, applies in spots.items() if applies)
