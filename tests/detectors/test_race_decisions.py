"""What search and diagnosis decide, given scripted outcomes. Nothing here runs a step."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from syncguard import Frame
from syncguard.detectors.races.search import RaceHistory, Search
from syncguard.distributed.coordinator import Coordinator
from syncguard.replay.operator_trace import Naming
from syncguard.replay.plan import NORMAL, SYNCHRONIZED, Launch, Trace, Work, Workaround
from syncguard.replay.replayer import Outcome, ReplayHistory
from syncguard.replay.sketch import sketch
from syncguard.replay.tolerance import Noise
from syncguard.runtime.results import Hints

MAIN, SIDE = 0, 1
HANDLES = [0, 77]
TWO_STREAMS = [MAIN, SIDE, SIDE, SIDE, MAIN, MAIN, MAIN]
RIGHT, WRONG = {"loss": 1.0}, {"loss": 2.0}


def stack_at(line):
    return (Frame("train.py", line, "step"),)


class ScriptedReplayer:
    """Answers each plan with `answer(plan)`. Launch `i` is on line `10 * i`."""

    method = "launches"
    watching_helps = holds_messages = False
    alteration = None
    general_streams = frozenset((MAIN, SIDE))

    def __init__(self, answer, streams=TWO_STREAMS, copies=None, record_stream_helps=False):
        self.answer, self.streams, self.copies = answer, streams, copies or {}
        self.record_stream_helps = record_stream_helps
        self.coordinator, self.history = Coordinator(), ReplayHistory()
        self.snapshot = SimpleNamespace(
            graph=SimpleNamespace(streams={77: "self.side"}, layers={5: "trunk.2"})
        )
        self.plans = []

    def phase(self):
        return nullcontext()

    def is_batch(self, address):
        return False

    def replay(self, plan, observer=None, compare=None):
        self.plans.append(plan)
        trace = Trace(
            handles=HANDLES[: max(self.streams) + 1], general_streams=self.general_streams
        )
        for index, stream in enumerate(self.streams):
            fresh = index == 0 or stream != self.streams[index - 1]
            launch = Launch(stream, self.copies.get(index, Work.KERNEL), fresh)
            if plan.describe:
                launch.stack, launch.place = stack_at(10 * index), ("train.py", 10 * index)
                launch.module = index
            trace.launches.append(launch)
        if plan.line is not None:  # four lines of host code follow each launch
            trace.lines = [stack_at(10 * (plan.end // 2 - 1) + line) for line in (1, 2, 3, 4)]
        helps = self.watching_helps or (self.record_stream_helps and observer is not Naming)
        values = RIGHT if observer and helps else self.answer(plan)
        return Outcome(sketch(values.items() if compare is None or compare else (), compare), trace)


def is_late(plan, launch, streams=TWO_STREAMS):
    earlier = range(plan.start, launch + 1)
    return any(index in earlier and streams[index] == streams[launch] for index in plan.delays)


def race(late, overtaker):
    return lambda plan: WRONG if is_late(plan, late) and plan.end > 2 * overtaker else RIGHT


def search(replayer, history=None, provoke=True):
    return Search(replayer, history or RaceHistory(), provoke).run()


def sites_of(finding):
    return [(site.role, site.line, site.lane) for site in finding.sites]


@pytest.mark.parametrize("late", [1, 2, 3])
@pytest.mark.parametrize("overtaker", [4, 5, 6])
def test_race_is_confirmed_with_the_role_and_line_of_each_site(late, overtaker):
    history = RaceHistory()
    finding = search(ScriptedReplayer(race(late, overtaker)), history)
    assert finding.kind == "stream-race"
    assert sites_of(finding) == [
        ("late", 10 * late, "side stream 1"),
        ("overtook", 10 * overtaker, "default stream"),
    ]
    assert finding.fix.endswith("torch.cuda.default_stream().wait_stream(self.side)")
    rows = [(row["wrong"], row["runs"], row["value"]) for row in finding.evidence["replays"]]
    assert rows == [(0, 1, 1.0), (0, 1, 1.0), (3, 3, 2.0), (0, 3, 1.0)]
    assert history.workarounds == [Workaround(("train.py", 10 * overtaker), awaited=SIDE)]


def test_side_stream_can_be_the_one_that_overtakes():
    finding = search(ScriptedReplayer(race(0, 2)))
    assert sites_of(finding) == [("late", 0, "default stream"), ("overtook", 20, "side stream 1")]
    assert finding.fix.endswith("self.side.wait_stream(torch.cuda.default_stream())")


def test_race_that_record_stream_removes_is_put_down_to_reused_memory():
    finding = search(ScriptedReplayer(race(2, 5), record_stream_helps=True))
    assert finding.fix.endswith("tensor.record_stream(self.side)")
    assert [site.layer for site in finding.sites] == ["", "trunk.2"]


def test_race_that_a_slower_host_hides_is_not_put_down_to_reused_memory():
    replayer = ScriptedReplayer(race(2, 5))
    replayer.watching_helps = True
    assert search(replayer).fix.endswith("wait_stream(self.side)")


@pytest.mark.parametrize(
    ("work", "kind", "roles"),
    [
        (Work.DOWNLOAD, "early-host-read", ("copied", "read")),
        (Work.UPLOAD, "early-host-write", ("uploaded", "written")),
    ],
)
def test_host_code_that_overtakes_a_copy_is_named_by_its_line(work, kind, roles):
    streams = [MAIN] * 5

    def answer(plan):
        """The third line after launch 2 touches what launch 1 copies."""
        ran_freely = plan.end > 6 or (plan.end == 6 and (plan.line is None or plan.line >= 3))
        return WRONG if is_late(plan, 1, streams) and ran_freely else RIGHT

    finding = search(ScriptedReplayer(answer, streams, copies={1: work}))
    assert finding.kind == kind
    assert sites_of(finding) == [(roles[0], 10, "default stream"), (roles[1], 23, "host")]


def test_correct_step_takes_one_delayed_replay_for_each_stream():
    replayer = ScriptedReplayer(lambda plan: RIGHT)
    assert search(replayer) is None
    assert replayer.plans[:2] == [NORMAL, SYNCHRONIZED]
    delayed = [{TWO_STREAMS[index] for index in plan.delays} for plan in replayer.plans[2:]]
    assert delayed == [{MAIN}, {SIDE}]


def test_normal_replay_that_had_stale_pinned_memory_is_run_again_if_nothing_is_delayed():
    def answer(plan):
        replayer.history.pinned_blocks[512] = 1
        return RIGHT

    search(replayer := ScriptedReplayer(answer), provoke=False)
    assert replayer.plans == [NORMAL, NORMAL, SYNCHRONIZED]


def test_difference_that_does_not_repeat_is_not_bisected():
    outliers = iter([WRONG])
    replayer = ScriptedReplayer(lambda plan: next(outliers, RIGHT) if plan.delays else RIGHT)
    history = RaceHistory()
    assert search(replayer, history) is None
    assert {plan.end for plan in replayer.plans} == {NORMAL.end, SYNCHRONIZED.end}
    assert history.unconfirmed == 0


def test_difference_that_fails_its_control_is_counted_and_not_reported():
    def answer(plan):
        """Only the trials record stacks. There, the sync before the overtaker does not help."""
        return WRONG if plan.describe and plan.delays else race(2, 5)(plan)

    replayer, history = ScriptedReplayer(answer), RaceHistory()
    assert search(replayer, history) is None
    assert [plan.end for plan in replayer.plans[-2:]] == [11, 10]
    assert history.unconfirmed == 1 and not history.workarounds


def test_value_that_grows_with_the_delay_is_time_dependent():
    replayer = ScriptedReplayer(lambda plan: RIGHT | {"seconds": 0.01 + sum(plan.delays.values())})
    history = RaceHistory()
    assert search(replayer, history) is None
    assert history.noise.time_dependent == {"seconds"}


def test_value_that_moves_with_a_delay_where_nothing_can_race_is_time_dependent():
    def answer(plan):
        is_slow = bool(plan.idle_s) or race(2, 5)(plan) is WRONG
        return RIGHT | {"is_slow": is_slow}

    history = RaceHistory()
    assert search(ScriptedReplayer(answer), history) is None
    assert history.noise.time_dependent == {"is_slow"}


def replays_in_each_search(replayer, history, searches):
    counts = []
    for _ in range(searches):
        replayer.plans.clear()
        assert search(replayer, history) is None
        assert replayer.plans[0] == NORMAL and not any(plan.delays for plan in replayer.plans)
        counts.append(len(replayer.plans))
    return counts


def test_step_on_one_stream_is_compared_early_and_then_at_every_fourth_check():
    replayer = ScriptedReplayer(lambda plan: RIGHT, [MAIN] * 5)
    assert replays_in_each_search(replayer, RaceHistory(), 9) == [2, 2, 2, 1, 1, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("streams", "copies", "kind"),
    [(TWO_STREAMS, {}, "stream-race"), ([MAIN] * 7, {2: Work.DOWNLOAD}, "early-host-read")],
)
def test_race_that_a_step_gains_later_is_found_at_the_next_check(streams, copies, kind):
    history = RaceHistory()
    replays_in_each_search(ScriptedReplayer(lambda plan: RIGHT, [MAIN] * 5), history, 4)

    def answer(plan):
        return WRONG if is_late(plan, 2, streams) and plan.end > 10 - len(copies) else RIGHT

    assert search(ScriptedReplayer(answer, streams, copies), history).kind == kind


def test_without_provoking_a_hidden_race_stays_hidden():
    replayer = ScriptedReplayer(race(2, 5))
    assert search(replayer, provoke=False) is None
    assert replayer.plans == [NORMAL, SYNCHRONIZED]


def test_without_provoking_a_race_that_shows_by_itself_is_located_with_no_delay():
    replayer = ScriptedReplayer(lambda plan: WRONG if plan.end > 2 * 5 else RIGHT)
    finding = search(replayer, provoke=False)
    assert sites_of(finding) == [("late", 30, "side stream 1"), ("overtook", 50, "default stream")]
    assert finding.evidence["without_delay"]
    assert not any(plan.delays or plan.idle_s for plan in replayer.plans)


@pytest.mark.parametrize(
    ("name", "error", "late_lines", "is_pursued"),
    [
        ("quiet", 0.01, (), False),
        ("quiet", 0.01, [("train.py", 20)], True),
        ("quiet", 0.03, (), True),
        ("exact", 0.01, (), True),
    ],
)
def test_familiar_noise_is_pursued_only_where_a_line_is_suspected(
    name, error, late_lines, is_pursued
):
    right = {"quiet": 1.0, "exact": 1.0}
    replayer = ScriptedReplayer(
        lambda plan: right | {name: 1 + error * (race(2, 5)(plan) is WRONG)}
    )
    history = RaceHistory()
    history.noise.levels.update(quiet=1e-5, loud=0.02)
    finding = Search(replayer, history, True, Hints(late_lines=late_lines)).run()
    assert (finding is not None) == is_pursued
    assert is_pursued or len(replayer.plans) == 2 + len(HANDLES)


@pytest.mark.parametrize(
    ("size", "error", "is_cleared", "is_pursued"),
    [(8, 1e-3, True, False), (8, 1e-3, False, True), (8, 1e-2, True, True), (1, 1e-3, True, True)],
)
def test_noise_may_spread_to_an_exact_tensor_only_if_a_recording_clears_the_step(
    size, error, is_cleared, is_pursued
):
    replayer = ScriptedReplayer(
        lambda plan: {"exact": torch.full([size], 1 + error * (race(2, 5)(plan) is WRONG))}
    )
    history = RaceHistory()
    history.noise.levels.update(quiet=1e-5, typical=4e-3, loud=0.04)
    assert (Search(replayer, history, True, Hints(is_cleared)).run() is not None) == is_pursued


def test_one_wild_value_does_not_make_a_large_error_familiar():
    noise = Noise()
    noise.levels.update(loss=1e-5, choice=1.0)
    assert not noise.is_familiar(sketch(RIGHT.items()), sketch(WRONG.items()))


def replays_in_searches_with(hints, history, streams, searches):
    counts = []
    for _ in range(searches):
        Search(
            replayer := ScriptedReplayer(lambda plan: RIGHT, streams), history, True, hints
        ).run()
        counts.append(len(replayer.plans))
    return counts


@pytest.mark.parametrize(
    ("is_cleared", "counts"), [(True, [4, 2, 2, 1, 1, 1, 2]), (False, [4] * 7)]
)
def test_step_that_a_recording_clears_is_delayed_only_once(is_cleared, counts):
    assert replays_in_searches_with(Hints(is_cleared), RaceHistory(), TWO_STREAMS, 7) == counts


def test_cleared_step_is_delayed_again_if_its_work_changes_early():
    history, hints = RaceHistory(), Hints(is_cleared=True)
    assert replays_in_searches_with(hints, history, TWO_STREAMS, 1) == [4]
    assert replays_in_searches_with(hints, history, [*TWO_STREAMS, MAIN], 1) == [4]


def test_step_whose_work_always_changes_leaves_no_growing_record():
    history = RaceHistory()
    for more in range(20):
        replays_in_searches_with(Hints(is_cleared=True), history, TWO_STREAMS + [MAIN] * more, 1)
    assert len(history.harmless_launches) == 3


@pytest.mark.parametrize(("is_cleared", "delayed"), [(True, {MAIN}), (False, {MAIN, SIDE})])
def test_stream_of_a_math_library_is_delayed_unless_a_recording_clears_it(is_cleared, delayed):
    replayer = ScriptedReplayer(lambda plan: RIGHT)
    replayer.general_streams = {MAIN}
    Search(replayer, RaceHistory(), True, Hints(is_cleared)).run()
    assert {TWO_STREAMS[index] for plan in replayer.plans for index in plan.delays} == delayed


@pytest.mark.parametrize("proven", [4, 200, 400])
def test_overtaker_that_a_recording_has_proven_is_tried_first_but_not_trusted(proven):
    streams = [MAIN, SIDE, SIDE, SIDE, *[MAIN] * 500]

    def located(hints):
        finding = Search(
            replayer := ScriptedReplayer(race(2, 200), streams), RaceHistory(), True, hints
        ).run()
        assert [site.line for site in finding.sites] == [20, 2000]
        return len(replayer.plans)

    hints = Hints(late_lines={("train.py", 20)}, early_lines={("train.py", 10 * proven)})
    saved = located(Hints()) - located(hints)
    assert saved >= (9 if proven == 200 else -2)


def test_node_of_a_recomputed_layer_is_named_by_the_recomputation():
    outer, inner = ("SwappedBackward", 1), ("MmBackward0", 7)
    launches = [
        Launch(0, Work.KERNEL, True, stack=stack_at(1), next_node=2),
        Launch(0, Work.KERNEL, True, stack=stack_at(2), next_node=8, node=outer),
        Launch(0, Work.KERNEL, True, next_node=9, node=inner),
        Launch(0, Work.KERNEL, True, stack=stack_at(3), next_node=9),  # the optimizer's
    ]
    assert Trace(launches).origin(launches[2]) == (stack_at(2), "MmBackward0")


def test_race_that_could_feed_a_bad_index_is_not_provoked():
    replayer = ScriptedReplayer(race(2, 5))
    assert search(replayer, RaceHistory(is_unsafe_to_delay=True)) is None
    assert replayer.plans and not any(plan.delays for plan in replayer.plans)


@pytest.mark.parametrize(
    ("answer", "provoke", "is_harmless"),
    [
        (lambda plan: RIGHT, True, True),
        (lambda plan: RIGHT, False, False),
        (race(2, 5), True, False),
    ],
)
def test_suspected_line_is_cleared_only_by_a_clean_delay(answer, provoke, is_harmless):
    history, lines = RaceHistory(), {("train.py", 20)}
    Search(ScriptedReplayer(answer), history, provoke, Hints(late_lines=lines)).run()
    assert history.harmless_lines == (lines if is_harmless else set())
