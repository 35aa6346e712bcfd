"""What removing a host sync would save, over calls and times that are written out here."""

import pytest

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings import host_waits
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.findings import Frame

READ, OTHER_READ, MODEL = 1, 2, 3


class Steps:
    """Times are in milliseconds, and a stack's key is its line."""

    def __init__(self):
        self.entries, self.now = [], 0
        self.start(1)

    def add(self, kind, after=0.005, **fields):
        self.now += int(1e6 * after)
        self.entries.append(Entry(kind, time=self.now, **fields))

    def start(self, serial):
        self.add(Kind.STEP_START, a=serial)

    def launch(self, after=0.005, line=MODEL):
        self.add(Kind.KERNEL, after, stack=line)

    def item(self, waits, line=READ):
        self.add(Kind.COPY, stack=line, flags=Flag.TO_PINNED, c=4)
        self.add(Kind.SYNC_STREAM, waits, stack=line)

    def guard_works(self, for_ms):
        self.add(Kind.OWN_WORK, for_ms, flags=Flag.OWN, a=self.now)

    def cost(self, serials=(1,)):
        stacks = {line: (Frame("train.py", line, "step"),) for line in range(4)}
        waits = host_waits.by_line(Timeline(Recording(self.entries, stacks, {}, {})), serials)
        return 1e3 * sum(wait.cost for wait in waits["train.py", READ])


@pytest.fixture
def steps():
    return Steps()


@pytest.mark.parametrize(("waits", "idle", "cost"), [(30, 0.5, 0.5), (30, 20, 20), (2, 20, 2)])
def test_sync_costs_the_gpus_idle_time_but_no_more_than_its_wait(steps, waits, idle, cost):
    steps.item(waits)
    steps.launch(after=idle)
    assert steps.cost() == pytest.approx(cost, abs=0.05)


def test_guards_own_work_is_no_part_of_a_cost(steps):
    steps.item(waits=30)
    steps.guard_works(for_ms=10)
    steps.launch(after=1)
    assert steps.cost() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("next_wait", "cost"), [(0.01, 10), (5, 1)])
def test_launches_that_the_gpu_keeps_up_with_count_as_idle_time(steps, next_wait, cost):
    steps.item(waits=30)
    for _ in range(10):
        steps.launch(after=1)
    steps.item(next_wait, line=OTHER_READ)
    assert steps.cost() == pytest.approx(cost, abs=0.1)


@pytest.mark.parametrize(("line", "cost"), [(READ, 5), (MODEL, 1)])
def test_line_that_syncs_in_a_loop_also_costs_its_own_time_between_syncs(steps, line, cost):
    for _ in range(100):
        steps.launch(after=0.041, line=line)
        steps.item(waits=0.01)
    assert steps.cost() == pytest.approx(cost, rel=0.05)


def test_step_that_the_host_stalled_in_is_passed_over(steps):
    for serial, idle in ((2, 25), (3, 1)):
        steps.start(serial)
        steps.item(waits=30)
        steps.launch(after=idle)
    assert steps.cost(serials=(2, 3)) == pytest.approx(1, abs=0.05)
