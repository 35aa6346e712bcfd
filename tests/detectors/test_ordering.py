"""The rules of order, over plain events that are written out here."""

import struct
import threading
from dataclasses import replace
from functools import partialmethod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recording import Entry, KernelInfo, MemoryEvent, MemoryHistory, Recording
from syncguard.detectors.recordings.indices import may_feed_a_bad_index
from syncguard.detectors.recordings.suspects import find_suspects
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.findings import Frame
from tests import recordings

MAIN, SIDE, THIRD = 0x100, 0x200, 0x300
SIZE = 16384
X, Y, Z = (0x7F00_0000_0000 + SIZE * place for place in range(3))
HOST, FOREIGN = 0x7E00_0000_0000, 0x7D00_0000_0000
KERNELS = {
    0: KernelInfo("triton_poi_fused_0", ((0, 8),)),
    1: KernelInfo("cudnn_conv", ((0, 128),)),
    2: KernelInfo("consume", ((0, 8), (8, 8))),
    3: KernelInfo("_ZN2at6native6gatherEPKf", ((0, 8),)),
    4: KernelInfo("cublas_gemv", ((0, 8),)),
    5: KernelInfo("_Z25multi_tensor_apply_kernel", ((0, 128),)),
    6: KernelInfo("_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL", ((0, 128),)),
}


class Events:
    """Each call is a line of its own, and returns the index of its entry."""

    def __init__(self):
        self.entries, self.history, self.lucky, self.now = [], [], set(), 0

    def add(self, kind, stream=0, line=None, **fields):
        self.now += 10_000
        line = len(self.entries) + 1 if line is None else line
        self.entries.append(Entry(kind, stack=line, time=self.now, stream=stream, **fields))
        return len(self.entries) - 1

    def write(self, stream, address, size=SIZE, **fields):
        return self.add(Kind.MEMSET, stream, a=address, c=size, **fields)

    def read(self, stream, address, size=SIZE, **fields):
        return self.add(Kind.COPY, stream, b=address, c=size, flags=Flag.TO_PAGEABLE, **fields)

    def kernel(self, number, stream, address, **fields):
        arguments = struct.pack("<Q120x", address)
        return self.add(Kind.KERNEL, stream, a=number, arguments=arguments, **fields)

    unknown_kernel = partialmethod(kernel, 0)
    library_kernel = partialmethod(kernel, 1)
    gather = partialmethod(kernel, 3)
    plain_library_kernel = partialmethod(kernel, 4)
    table_kernel = partialmethod(kernel, 5)
    collective = partialmethod(kernel, 6)

    def graph(self, stream):
        return self.add(Kind.OPAQUE, stream, flags=Flag.GRAPH)

    def custom_kernel(self, stream, *addresses):
        arguments = struct.pack(f"<{len(addresses)}Q", *addresses).ljust(16, b"\0")
        return self.add(Kind.KERNEL, stream, a=2, arguments=arguments)

    def upload(self, stream):
        return self.add(Kind.COPY, stream, flags=Flag.FROM_PINNED, a=X, b=HOST, c=SIZE)

    def wait(self, waiter, awaited):
        self.add(Kind.RECORD, awaited, a=1)
        self.add(Kind.WAIT, waiter, a=1)

    def poll(self, stream, by_allocator):
        self.add(Kind.RECORD, stream, a=2)
        self.add(Kind.SYNC_EVENT, a=2, flags=Flag.POLL)
        self.lucky |= {len(self.entries)} if by_allocator else set()

    def allocator(self, *actions):
        self.now += 10_000
        self.history += [MemoryEvent(self.now, each, X, SIZE, MAIN) for each in actions]

    def suspects(self):
        return find_suspects(self.recording()).pairs

    def recording(self):
        lines = range(len(self.entries) + 1)
        return Recording(
            self.entries,
            {line: (Frame("train.py", line, "step"),) for line in lines},
            KERNELS,
            {line: line not in self.lucky for line in lines},
            MemoryHistory(0, [(e, SIZE) for e in (X, Y, Z)], [(X, 3 * SIZE)], self.history),
        )

    def proven(self):
        return [(each.late, each.early) for each in self.suspects() if each.is_proven]


@pytest.fixture
def events():
    return Events()


@pytest.mark.parametrize(
    "pair", ["write read", "read write", "write write", "write unknown_kernel"]
)
def test_unordered_write_is_proven(events, pair):
    first, second = (getattr(events, name) for name in pair.split())
    expected = first(MAIN, X), second(SIDE, X)
    assert events.proven() == [expected]


ORDERS = {
    "a wait": lambda e: e.wait(SIDE, MAIN),
    "a chain of waits": lambda e: (e.wait(THIRD, MAIN), e.wait(SIDE, THIRD)),
    "a stream's sync": lambda e: e.add(Kind.SYNC_STREAM, MAIN),
    "the device's sync": lambda e: e.add(Kind.SYNC_ALL),
    "another thread's sync": lambda e: e.add(Kind.SYNC_STREAM, MAIN, thread=2),
    "a whole context's event": lambda e: (
        e.add(Kind.RECORD, a=1, flags=Flag.IMPLIED),
        e.add(Kind.WAIT, SIDE, a=1),
    ),
    "the program's poll": lambda e: e.poll(MAIN, by_allocator=False),
}
POSSIBLE_ORDERS = {
    "a wait for a value": lambda e: e.add(Kind.WAIT_ALL, SIDE),
    "a host function": lambda e: e.add(Kind.SYNC_STREAM, MAIN, flags=Flag.IMPLIED),
    "a graph that may wait": lambda e: (e.add(Kind.RECORD, MAIN, a=1), e.graph(SIDE)),
    "a graph that may record": lambda e: (e.graph(MAIN), e.add(Kind.WAIT, SIDE, a=1)),
    "one graph after another": lambda e: (e.graph(MAIN), e.graph(SIDE)),
    "another context's sync": lambda e: e.add(Kind.SYNC_ALL, context=2),
    "a whole context's wait": lambda e: (
        e.add(Kind.RECORD, MAIN, a=1),
        e.add(Kind.WAIT, a=1, flags=Flag.IMPLIED),
    ),
}
NO_ORDERS = {
    "the opposite wait": lambda e: e.wait(MAIN, SIDE),
    "the other stream's sync": lambda e: e.add(Kind.SYNC_STREAM, SIDE),
    "the guard's sync": lambda e: e.add(Kind.SYNC_ALL, flags=Flag.OWN),
    "a graph, with no event": lambda e: e.graph(MAIN),
    "an allocator's poll": lambda e: e.poll(MAIN, by_allocator=True),
}


@pytest.mark.parametrize("name", ORDERS | POSSIBLE_ORDERS | NO_ORDERS)
def test_what_orders_two_streams(events, name):
    events.write(MAIN, X)
    (ORDERS | POSSIBLE_ORDERS | NO_ORDERS)[name](events)
    events.read(SIDE, X)
    expected = [] if name in ORDERS else [name in NO_ORDERS]
    assert [each.is_proven for each in events.suspects()] == expected


def test_event_recorded_before_a_graph_does_not_cover_it(events):
    events.add(Kind.RECORD, MAIN, a=1)
    late = events.read(MAIN, X)
    events.graph(MAIN)
    events.add(Kind.WAIT, SIDE, a=1)
    early = events.write(SIDE, X)
    assert events.proven() == [(late, early)]


def test_event_covers_only_what_came_before_it(events):
    events.wait(SIDE, MAIN)
    expected = events.write(MAIN, X), events.read(SIDE, X)
    assert events.proven() == [expected]


@pytest.mark.parametrize("flags", [Flag.BLOCKING, 0])
def test_only_a_blocking_stream_follows_the_default_one(events, flags):
    events.write(MAIN, X, flags=Flag.LEGACY)
    events.write(SIDE, X, flags=flags)
    assert len(events.proven()) == (not flags)


@pytest.mark.parametrize("waiter_comes_first", [False, True])
@pytest.mark.parametrize("signal", ["flag", "value", None])
def test_kernel_that_may_wait_for_a_flag_leaves_the_pair_unconfirmed(
    events, signal, waiter_comes_first
):
    def consume():
        events.custom_kernel(MAIN, Y)
        events.read(MAIN, X)

    def produce():
        events.write(SIDE, X)
        if signal == "flag":
            events.write(SIDE, Y, 4)
        elif signal == "value":
            events.add(Kind.SIGNAL, SIDE)

    for part in (consume, produce) if waiter_comes_first else (produce, consume):
        part()
    assert events.suspects() and bool(events.proven()) == (signal is None)


def test_custom_kernel_that_reads_a_refilled_tensor_is_still_a_race(events):
    expected = events.custom_kernel(MAIN, X, Y), events.write(SIDE, X)
    assert events.proven() == [expected]


def test_wait_for_a_value_may_be_for_a_later_launch(events):
    events.add(Kind.WAIT_ALL, MAIN)
    events.read(MAIN, X)
    events.write(SIDE, X)
    assert [each.is_proven for each in events.suspects()] == [False]


def test_two_readers_are_no_suspect(events):
    events.read(MAIN, X)
    events.read(SIDE, X)
    assert not events.suspects()


def test_copies_to_disjoint_parts_are_no_suspect(events):
    events.write(MAIN, X, SIZE // 2)
    events.write(SIDE, X + SIZE // 2, SIZE // 2)
    assert not events.suspects()


@pytest.mark.parametrize("kernel", ["gather", "unknown_kernel"])
@pytest.mark.parametrize("size", [SIZE // 2, SIZE])
def test_base_pointer_collides_only_with_a_write_of_the_whole_tensor(events, kernel, size):
    events.write(SIDE, X, size)
    getattr(events, kernel)(MAIN, X)
    assert [each.is_proven for each in events.suspects()] == [size == SIZE]


@pytest.mark.parametrize("kernel", ["table_kernel", "collective"])
def test_address_in_a_table_may_be_stale(events, kernel):
    events.allocator("free_requested", "free_completed", "alloc")
    getattr(events, kernel)(MAIN, X)
    events.write(SIDE, X)
    assert [each.is_proven for each in events.suspects()] == [False]


def test_one_library_call_may_share_memory_among_its_streams(events):
    events.write(MAIN, X, line=1)
    events.library_kernel(SIDE, X, line=1)
    assert not events.suspects()


def test_write_from_before_a_long_library_call_is_still_compared(events):
    late = events.write(MAIN, X)
    for _ in range(200):
        events.library_kernel(MAIN, X, line=0)
    early = events.library_kernel(SIDE, X, line=0)
    assert events.proven() == [(late, early)]


@pytest.mark.parametrize("line", [0, 1], ids=["backward pass", "loop over streams"])
@pytest.mark.parametrize("second", ["write", "gather"])
def test_race_between_launches_with_one_stack_is_proven(events, line, second):
    expected = events.write(MAIN, X, line=line), getattr(events, second)(SIDE, X, line=line)
    assert events.proven() == [expected]


@pytest.mark.parametrize("reused", [FOREIGN, FOREIGN + SIZE])
def test_drivers_pool_forgets_only_the_memory_that_it_hands_out(events, reused):
    events.add(Kind.COPY, MAIN, a=FOREIGN, c=SIZE)
    events.add(Kind.ALLOC_ASYNC, a=reused, c=SIZE)
    events.read(SIDE, FOREIGN)
    assert len(events.proven()) == (reused != FOREIGN)


@pytest.mark.parametrize(
    ("stack", "is_in_check", "is_proven"),
    [
        ((), True, False),
        ((Frame("hooks.py", 3, "on_reduced"),), True, False),
        ((Frame("train.py", 3, "save"), Frame(threading.__file__, 9, "_bootstrap")), True, True),
        ((), False, True),
    ],
)
def test_librarys_thread_may_be_working_for_a_replay(events, stack, is_in_check, is_proven):
    events.write(MAIN, X)
    events.add(Kind.CHECK, flags=Flag.OWN)
    if not is_in_check:
        events.add(Kind.STEP_START)
    line = events.entries[events.write(SIDE, X, thread=2)].stack
    recording = events.recording()
    suspects = find_suspects(replace(recording, stacks={**recording.stacks, line: stack})).pairs
    assert [each.is_proven for each in suspects] == [True] * is_proven


def test_one_missing_wait_is_proven_once(events):
    late = [events.write(SIDE, each) for each in (X, Y)]
    early = [events.read(MAIN, each) for each in (X, Y)]
    assert events.proven() == [(late[0], early[0])]


@pytest.mark.parametrize("second", ["gather", "unknown_kernel"])
def test_new_block_races_with_a_reader_but_not_with_a_kernel_that_may_fill_the_rest(events, second):
    events.allocator("free_requested", "free_completed", "alloc")
    events.unknown_kernel(MAIN, X)
    getattr(events, second)(SIDE, X)
    assert [each.is_proven for each in events.suspects()] == [second == "gather"]


def test_free_that_a_poll_completes_within_a_microsecond_is_safe(events):
    events.read(SIDE, X)
    events.poll(SIDE, by_allocator=True)
    events.allocator("free_requested", "free_completed", "alloc")
    events.unknown_kernel(MAIN, X)
    assert not events.suspects()


@pytest.mark.parametrize("has_record_stream", [False, True])
def test_reuse_of_memory_needs_record_stream_even_after_a_lucky_poll(events, has_record_stream):
    events.read(SIDE, X)
    events.allocator("free_requested", *["free_completed"] * (not has_record_stream))
    events.now += 1_000_000
    events.poll(SIDE, by_allocator=True)
    events.allocator(*["free_completed"] * has_record_stream, "alloc")
    events.unknown_kernel(MAIN, X)
    assert [each.is_reuse for each in events.suspects()] == [True] * (not has_record_stream)


@pytest.mark.parametrize("joins", [False, True])
def test_captured_branches_are_compared_only_with_each_other(events, joins):
    events.write(THIRD, X)
    events.add(Kind.CAPTURE_BEGIN, MAIN)
    events.wait(SIDE, MAIN)
    late = events.write(SIDE, X)
    if joins:
        events.wait(MAIN, SIDE)
    early = events.read(MAIN, X)
    events.add(Kind.CAPTURE_END, MAIN)
    assert events.proven() == [(late, early)] * (not joins)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    ("copy", "access", "kind"),
    [
        ({"flags": Flag.TO_PINNED, "a": HOST, "b": X}, Kind.HOST_READ, "early-host-read"),
        ({"flags": Flag.FROM_PINNED, "a": X, "b": HOST}, Kind.HOST_WRITE, "early-host-write"),
        ({"flags": Flag.FROM_PINNED, "a": X, "b": HOST}, Kind.SOURCE_CHANGED, "early-host-write"),
        ({"flags": Flag.FROM_PINNED, "a": X, "b": HOST}, Kind.HOST_READ, None),
    ],
)
def test_host_must_wait_for_a_copy(events, copy, access, kind, waits):
    events.add(Kind.COPY, MAIN, c=SIZE, **copy)
    copied_at = events.now
    if waits:
        events.add(Kind.SYNC_STREAM, MAIN)
    events.add(access, a=HOST + SIZE, b=copied_at, c=8)
    assert not events.suspects()
    events.add(access, a=HOST + 8, b=copied_at, c=8)
    assert [each.kind for each in events.suspects()] == ([] if waits or not kind else [kind])


def test_source_refilled_after_its_upload_does_not_blame_the_next(events):
    events.upload(MAIN)
    first_at = events.now
    events.poll(MAIN, by_allocator=True)
    events.upload(MAIN)
    events.add(Kind.SOURCE_CHANGED, a=HOST, b=first_at, c=SIZE)
    assert not events.suspects()


@pytest.mark.parametrize("writer", ["graph", "kernel"])
def test_source_that_the_gpu_may_have_changed_is_unconfirmed(events, writer):
    events.upload(MAIN)
    uploaded_at = events.now
    events.graph(MAIN) if writer == "graph" else events.unknown_kernel(MAIN, HOST)
    events.add(Kind.SOURCE_CHANGED, a=HOST, b=uploaded_at, c=SIZE)
    assert [each.is_proven for each in events.suspects()] == [False]


@pytest.mark.parametrize(("kind", "counts"), [(Kind.SYNC_ALL, True), (Kind.SYNC_STREAM, False)])
def test_guards_free_lets_pinned_memory_change_hands_but_its_delay_does_not(events, kind, counts):
    events.upload(MAIN)
    events.add(kind, MAIN, flags=Flag.OWN | Flag.IMPLIED)
    events.add(Kind.HOST_WRITE, a=HOST, c=8)
    assert len(events.proven()) == (not counts)


@pytest.mark.parametrize("offset", [0, 256])
def test_address_in_a_librarys_large_parameter_is_real_only_where_a_tensor_starts(events, offset):
    events.write(SIDE, X)
    events.library_kernel(MAIN, X + offset)
    assert [each.is_proven for each in events.suspects()] == [not offset]


@pytest.mark.parametrize("first", [Kind.MEMSET, Kind.COPY])
@pytest.mark.parametrize("second", ["plain_library_kernel", "library_kernel", "gather"])
def test_memory_of_a_librarys_own_needs_a_copy_and_a_plain_argument(events, first, second):
    events.add(first, SIDE, a=FOREIGN, c=SIZE)
    getattr(events, second)(MAIN, FOREIGN)
    is_proven = first == Kind.COPY and second == "plain_library_kernel"
    assert [each.is_proven for each in events.suspects()] == [is_proven]


def test_site_in_the_backward_pass_is_the_line_that_called_it():
    inside = Frame(torch.autograd.__file__, 1, "_make_grads")
    caller = Frame("/site-packages/lightning/module.py", 7, "backward")
    entries = [Entry(Kind.KERNEL, Flag.LEGACY, 1, 1), Entry(Kind.KERNEL, Flag.AUTOGRAD, 2, 0)]
    site = Timeline(Recording(entries, {0: (), 1: (inside, caller)}, {}, {})).site("late", 1)
    assert (site.file, site.line, site.operation) == (caller.file, 7, "backward pass")


def test_saved_recording_gives_the_same_suspects(events, tmp_path):
    events.allocator("free_requested", "free_completed", "alloc")
    events.unknown_kernel(MAIN, X)
    events.library_kernel(SIDE, X)
    recordings.save(tmp_path / "race.json.xz", events.recording())
    assert (
        find_suspects(recordings.load(tmp_path / "race.json.xz")).pairs == events.suspects() != []
    )


STREAMS = st.sampled_from([MAIN, SIDE, THIRD])
CALLS = st.one_of(
    st.tuples(st.sampled_from(["read", "write"]), STREAMS, st.sampled_from([X, Y])),
    st.tuples(st.just("wait"), STREAMS, STREAMS),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(CALLS, max_size=14))
def test_clocks_agree_with_plain_reachability(calls):
    events, before, launches, races = Events(), {MAIN: set(), SIDE: set(), THIRD: set()}, {}, set()
    for name, stream, other in calls:
        index = getattr(events, name)(stream, other)
        if name == "wait":
            before[stream] |= before[other]
            continue
        for earlier, (its_name, address) in launches.items():
            if address == other and "write" in (name, its_name) and earlier not in before[stream]:
                races.add((earlier, index))
        launches[index] = name, other
        before[stream].add(index)
    assert set(events.proven()) <= races and bool(events.proven()) == bool(races)


@pytest.mark.parametrize(
    ("is_used", "between", "is_replaced", "expected"),
    [
        (True, None, False, [True]),
        (False, None, False, [False]),
        (True, Kind.SYNC_ALL, False, []),
        (True, Kind.STEP_START, False, [False]),
        (True, Kind.STEP_START, True, [True]),
    ],
)
def test_view_that_is_dropped_before_any_wait(events, is_used, between, is_replaced, expected):
    events.add(Kind.COPY, MAIN, flags=Flag.TO_PINNED, a=HOST, b=X, c=SIZE)
    events.add(Kind.HOST_VIEW, a=HOST, b=is_used, c=SIZE)
    events.poll(MAIN, by_allocator=True)
    if between:
        events.add(between)
    events.add(Kind.VIEW_DROPPED, a=HOST, b=is_replaced, c=SIZE)
    assert [each.is_proven for each in events.suspects()] == expected


def test_view_of_a_whole_ring_is_no_read_of_the_slot_in_flight(events):
    events.add(Kind.COPY, MAIN, flags=Flag.TO_PINNED, a=HOST, b=X, c=SIZE)
    for kind in (Kind.HOST_VIEW, Kind.VIEW_DROPPED):
        events.add(kind, a=HOST, b=True, c=2 * SIZE)
    assert [each.is_proven for each in events.suspects()] == [False]


@pytest.mark.parametrize(
    ("late", "early", "expected"),
    [
        ("write", "unknown_kernel", True),
        ("unknown_kernel", "write", True),
        ("write", "gather", False),
        ("library_kernel", "write", False),
        ("unknown_kernel", "unknown_kernel", False),
    ],
)
def test_which_races_could_give_an_unclamped_kernel_a_bad_index(events, late, early, expected):
    getattr(events, late)(SIDE, X)
    getattr(events, early)(MAIN, X)
    (suspect,) = events.suspects()
    assert may_feed_a_bad_index(suspect, events.recording()) == expected
