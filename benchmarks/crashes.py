"""How long a user waits between a device-side assert and its finding."""

import contextlib
import time

from benchmarks.timing import alone
from tests import gpu_lock
from tests.cases import crashes
from tests.harness import FRAMEWORKS, GUARDS, bugs, lines_of, marked_lines, run


def _crash(framework, kind):
    """Timed from the fetch of the bad batch until the error has left the trainer."""
    case, guard, started = kind(), GUARDS[framework](), []
    with contextlib.suppress(RuntimeError):
        run(framework, case, guard, loader=_timed(case.batches(24), started))
    seconds = time.perf_counter() - started[crashes.BAD_STEP]
    (finding,) = bugs(guard.report)
    located = finding.batch_index == crashes.BAD_STEP and marked_lines(kind) & lines_of(finding)
    return (
        f"{kind.__name__}, {framework}: {'located' if located else 'NOT LOCATED'} in "
        f"{seconds:.1f} s, by {finding.evidence.get('found_by')}"
    )


def _timed(batches, times):
    for batch in batches:
        times.append(time.perf_counter())
        yield batch


def crash_reports():
    for kind in reversed(crashes.CASES):
        for framework in FRAMEWORKS:
            with gpu_lock.holding(exclusive=True):
                yield alone(_crash, framework, kind)
