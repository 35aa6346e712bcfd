"""The comparison of positions, with no process group."""

import json
from pathlib import Path

import pytest

from syncguard.detectors.ranks import comparison, messages
from syncguard.detectors.ranks.position import RUNNING, Position
from syncguard.detectors.ranks.position_store import stored_positions
from syncguard.reporting.console import render_finding
from syncguard.reporting.ignore import parse_rule, rule_for
from tests.cases.positions import many_ranks, position_of, record


def finding_of(positions):
    mismatch = next(comparison.mismatches(positions), None)
    return mismatch and messages.finding(mismatch, messages.gaps(positions))


@pytest.mark.parametrize(("size", "odd"), [(64, {17}), (1024, set(range(3, 1024, 8)))])
def test_many_ranks_are_one_screen(size, odd):
    finding = finding_of(list(map(Position.from_json, many_ranks(size, odd, 200))))
    assert set(finding.evidence["odd_ranks"]) == odd
    assert [site.line for site in finding.sites] == [40, 10]
    lines = render_finding(finding).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 160


def test_what_was_not_compared_is_said():
    positions = list(map(Position.from_json, many_ranks(4, {1}, 9)))[:3]
    positions[2] = position_of(2, 4, [])
    positions[2].has_recorder = False
    missing, blind = finding_of(positions).evidence["notes"]
    assert "rank 3, from which nothing has come" in missing and "rank 2, whose Flight" in blind


def test_different_collectives_are_no_finding_while_nobody_waits():
    positions = list(map(Position.from_json, many_ranks(2, {1}, 9)))
    for each in positions:
        each.state = RUNNING
    assert finding_of(positions) is None


def test_rank_that_is_only_behind_is_no_finding():
    records = [record(1, "all_reduce", 10), record(2, "all_reduce", 10, is_done=False)]
    assert finding_of([position_of(0, 2, records), position_of(1, 2, records[:1])]) is None


def test_wrapper_that_started_one_rank_does_not_move_the_place_of_a_mismatch():
    def position(rank, last, *wrapper):
        records = [record(1, "all_reduce", 10), record(2, last, 20, is_done=False)]
        outer = [("train.py", 50, "<module>"), *wrapper]
        return position_of(rank, 2, [r._replace(frames=[*r.frames, *outer]) for r in records])

    finding = finding_of([position(0, "barrier", ("launch.py", 3, "main")), position(1, "reduce")])
    assert [site.line for site in finding.sites] == [20, 20]


def test_rule_for_one_metric_does_not_silence_another():
    def mismatch_of(key):
        positions = list(map(Position.from_json, many_ranks(2, {1}, 9)))
        calls = positions[1].calls
        calls[-1] = calls[-1]._replace(label=key)
        return finding_of(positions)

    rule = parse_rule(rule_for(mismatch_of("val/top[1]")))
    assert rule.text == "rank-mismatch:<metric>::val/top[[]1]"
    assert rule.matches(mismatch_of("val/top[1]")) and not rule.matches(mismatch_of("loss"))


def test_position_with_a_byte_order_mark_is_read_and_one_in_utf_16_is_named():
    for rank, text in enumerate(many_ranks(2, {1}, 9)):
        Path(f"position-rank{rank}.json").write_text(f"{text}\r\n", ["utf-8-sig", "utf-16"][rank])
    positions = stored_positions(Path(), warnings := [])
    assert [each.rank for each in positions] == [0]
    assert "position-rank1.json" in warnings[0] and "it is not UTF-8" in warnings[0]


def test_files_of_an_earlier_job_and_damaged_ones_are_left_out():
    first, second = many_ranks(2, {1}, 9)
    Path("position-rank0.json").write_text(json.dumps(json.loads(first) | {"since": 5, "time": 6}))
    Path("position-rank1.json").write_text(second)
    Path("position-rank2.json").write_text(second[:50])
    Path("position-rank3.json").write_text(json.dumps(json.loads(second) | {"format": 2}))
    positions = stored_positions(Path(), warnings := [])
    assert [each.rank for each in positions] == [0]
    assert "position-rank2.json" in warnings[0] and "format 2" in warnings[1]
