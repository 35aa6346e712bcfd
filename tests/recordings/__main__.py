"""`python -m tests.recordings NAME ...` records programs of tests/cases. It needs a GPU."""

import sys

import syncguard
from syncguard.base.patching import patched
from syncguard.detectors.recordings import detector
from tests import recordings
from tests.cases import healthy, outside_the_step, reported
from tests.harness import GUARDS
from tests.processes import in_new_process


def _run(name, fixed):
    if job := getattr(healthy, name, None):
        step, batches, _ = job()
        with syncguard.Guard() as guard:
            step = guard.wrap(step)
            for batch in batches:
                step(batch)
    else:
        program = getattr(reported, name, None) or getattr(outside_the_step, name)
        program(lambda framework: GUARDS[framework](), fixed)


def record(name, fixed):
    """Keeps the longest that the guard analyses."""
    seen, find_suspects = [], detector.find_suspects

    def keeping(recording, reads_kernels):
        seen.append(recording)
        return find_suspects(recording, reads_kernels)

    with patched(detector, "find_suspects", keeping):
        _run(name, fixed)
    if not seen:
        print(f"{name}: nothing to save, since no iteration needed an analysis")
        return
    path = recordings.FOLDER / f"{name}{'-fixed' * fixed}.json.xz"
    recordings.save(path, max(seen, key=lambda each: len(each.entries)))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for fixed in (False,) if hasattr(healthy, name) else (False, True):
            in_new_process(record, name, fixed)
