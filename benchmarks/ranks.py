"""How the comparison of ranks grows with their number. It needs no GPU."""

import time

from syncguard.detectors.ranks import comparison, messages
from syncguard.detectors.ranks.position import Position
from tests.cases.positions import many_ranks

_RECORDS = 2000  # a full Flight Recorder


def _merge(size):
    texts = list(many_ranks(size, {17}, _RECORDS))
    started = time.perf_counter()
    positions = list(map(Position.from_json, texts))
    finding = messages.finding(next(comparison.mismatches(positions)), ())
    assert finding.evidence["odd_ranks"] == [17]
    return time.perf_counter() - started, sum(map(len, texts))


def merging():
    (seconds, size), (more_seconds, more_size) = _merge(64), _merge(1024)
    yield f"64 ranks: {seconds:.2f} s for {size / 2**20:.1f} MiB"
    yield (
        f"1,024 ranks: {more_seconds:.2f} s for {more_size / 2**20:.1f} MiB, "
        f"{more_seconds / seconds:.1f} times the time and {more_size / size:.1f} times the bytes"
    )
