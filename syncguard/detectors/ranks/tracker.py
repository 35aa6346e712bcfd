"""Each process has one thread that posts its rank's position. On rank 0 it also compares them all.

The thread outlives the guard's runs, since the rank at fault may have left its loop. Outside a run
a rank touches the store only while it waits in a collective, because the store's host may have
exited.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import OWN_THREAD, has_ranks, process
from syncguard.cuda import health
from syncguard.detectors.ranks import comparison, messages
from syncguard.detectors.ranks.abort_delay import aborts_delayed
from syncguard.detectors.ranks.captures import GraphCaptures
from syncguard.detectors.ranks.comparison import Mismatch, Proof
from syncguard.detectors.ranks.position import (
    CUT_OFF,
    RUNNING,
    WAITING,
    Position,
    PositionBuilder,
    Progress,
)
from syncguard.detectors.ranks.position_store import PositionStore
from syncguard.distributed import labels, whereabouts
from syncguard.distributed.mailbox import Mailbox, Message
from syncguard.distributed.timeouts import timeouts
from syncguard.findings import Finding

# This thread takes the GIL from the job, so it gets a fifth of the default budget. A job that has
# stalled loses nothing by it, and wants its report soon.
_SHARE, _SHARE_WHEN_STALLED = 0.002, 0.01
_MOST_MARKS = 4096  # two a step, to cover a Flight Recorder of 2,000 entries at one a step
_NO_STORE = "The process group's store is gone, so only the files in this folder were compared."
_WAITS = "waits"
"""A stalled rank posts the group and the sequence number of its collective under this key of the
process group's store.
"""
_HANGING, _SILENT = "reported hanging", "reported silent"
"""A rank posts under one of these keys of the store once it has reported a mismatch that hangs the
job, or one that only gives wrong values. So a job gets only one finding of each form.
"""


class _RateLimit:
    """A `_RateLimit` spaces out a recurring task so that it takes a small share of the time."""

    def __init__(self) -> None:
        self._ended, self._cost = time.monotonic(), 0.0

    def is_due(self, is_urgent: bool) -> bool:
        wait = max(timeouts.between_posts, self._cost / _SHARE)
        if is_urgent:
            wait = min(self._cost / _SHARE_WHEN_STALLED, timeouts.between_urgent_posts)
        return time.monotonic() - self._ended >= wait

    def done(self, started: float) -> None:
        self._ended = time.monotonic()
        self._cost = self._ended - started


class RankTracker:
    """A `RankTracker` runs the thread that posts this rank's position and compares the ranks'.

    It lasts as long as the default process group does. All guards of the process share it. Their
    `RankDetector`s set its public attributes.
    """

    _current: RankTracker | None = None

    @classmethod
    def current(cls) -> RankTracker | None:
        """Return the tracker of the default process group, or None if there is only one rank."""
        if cls._current is not None and not cls._current._mailbox.is_current:
            cls._current._close()
        if cls._current is None and has_ranks():
            cls._current = RankTracker()
        return cls._current

    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._mailbox = Mailbox.current()
        self.positions = PositionStore(self._mailbox, self._size)
        self.publish: Callable[[Finding], None] = lambda finding: None
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self.open_runs = 0
        self.is_checking = False
        """A check is running, so that a pause in the collectives is not a stall."""
        self.is_cut_off = False
        """A collective has failed. Until the job goes on, the position that says so is kept."""
        self.loop_thread = threading.get_ident()
        self.marks: deque[tuple[int, Progress]] = deque([(time.time_ns(), Progress())], _MOST_MARKS)
        """This lists the rank's latest changes of progress, each with its Unix time in nanoseconds,
        so that a collective's batch can be looked up later.
        """
        self.ended: dict[str, list[int]] = {}
        """This maps each loop's name to the number of its latest finished run, and to its count of
        batches by then.
        """
        self.own: Position | None = None
        """This is the position that was posted last."""
        self._started_ns = time.time_ns()
        self._status: Any = None
        self._moved_at, self._has_posted_stall = time.monotonic(), False
        self._stall_s, self._longest_stall_s = timeouts.stall, timeouts.longest_stall
        self._undo = ExitStack()
        self._captures = GraphCaptures()
        if torch_private.uses_nccl():
            self._undo.enter_context(self._captures.followed())
        else:
            self._undo.enter_context(aborts_delayed())
            self._longest_stall_s = timeouts.longest_stall_on_gloo
        self._posting, self._comparing = _RateLimit(), _RateLimit()
        self._latest_wait: Message | None = None
        self._suspected_at: float | None = None
        self._reported: set[str] = set()
        self._is_behind = False
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._undo.enter_context(patched(process, "holds_up_a_rank", self._holds_up_a_rank))
        self._undo.enter_context(whereabouts.provided_by(self._evidence_for_a_hang))
        self._thread = threading.Thread(target=self._run, name=OWN_THREAD, daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def _close(self) -> None:
        """Stop the tracker's thread and undo its patches.

        A daemon thread that is inside a call to the store as Python exits aborts the process.
        """
        self._stop.set()
        self._undo.close()
        atexit.unregister(self._close)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeouts.stall)
        self._mailbox.close()
        if RankTracker._current is self:
            RankTracker._current = None

    def _holds_up_a_rank(self) -> bool:
        """Return whether another rank waits for this one, whose collectives are still stalled."""
        return self._is_behind and torch_private.flight_status() == self._status

    def _run(self) -> None:
        health.start_own_thread()
        try:
            while not self._stop.wait(timeouts.tick) and self._mailbox.is_current:
                with self._lock:
                    self._tick()
        except Exception as error:
            if self._mailbox.is_current:
                self.on_failure(error)
                return
        self._close()

    def _tick(self) -> None:
        now, status = time.monotonic(), torch_private.flight_status()
        if status != self._status or self.is_checking:
            self._note_movement(now, status)
        self._post_if_due(now)
        if self.open_runs and self._has_posted_stall and self.own is not None:
            wait = self._mailbox.read(_WAITS)
            group, number = wait.value if wait else ("", 0)
            self._is_behind = group in self.own.groups and self.own.groups[group].last < number
        self._compare_if_due(now)

    def _note_movement(self, now: float, status: Any) -> None:
        """Record that the rank has made progress, and withdraw any stall that it has posted.

        A pause as long as that stall is then normal for this job, so the stall timeout grows.
        """
        if self._has_posted_stall:
            with_a_margin = 1.5 * (now - self._moved_at)
            self._stall_s = min(max(self._stall_s, with_a_margin), self._longest_stall_s)
        self._status, self._moved_at, self._has_posted_stall = status, now, False
        self._is_behind = False
        if self.own is not None and self.own.state == WAITING:
            self.own.state = RUNNING
            self.positions.post(self.own, to_file=True)

    def _post_if_due(self, now: float) -> None:
        is_stalled = now - self._moved_at >= self._stall_s
        is_news = is_stalled and not self._has_posted_stall
        is_unfinished = any(issued > done for issued, done in self._status)
        may_post = self.open_runs or (is_news and is_unfinished)
        is_busy = self.is_checking or self.is_cut_off
        if may_post and not is_busy and self._posting.is_due(is_urgent=is_news):
            has_posted = self.post(WAITING if is_stalled else RUNNING, to_file=is_news)
            self._has_posted_stall = is_stalled and (has_posted or self._has_posted_stall)

    def _compare_if_due(self, now: float) -> None:
        """Compare the ranks' positions if this is rank 0 and a comparison is due.

        Rank 1 does so too after a long wait in a collective, in case rank 0 is gone.
        """
        is_waiting = self.own is not None and self.own.state == WAITING
        is_deputy = self.rank == 1 and is_waiting
        if is_deputy and self.has_reported_a_hang:  # this is noted while the store is still there
            self._reported.add(_HANGING)
        if self.rank == 0 or (is_deputy and now - self._moved_at > timeouts.deputy):
            wait = self._mailbox.read(_WAITS)
            is_urgent = wait != self._latest_wait or self._suspected_at is not None or is_waiting
            if (is_urgent or self.open_runs) and self._comparing.is_due(is_urgent):
                self._latest_wait = wait
                self.compare()

    def post(self, state: str, to_file: bool = False) -> bool:
        """Post this rank's position and return True, unless a CUDA graph is being captured.

        The state `WAITING` is posted only if a collective is unfinished.
        """
        with self._lock:
            started = time.monotonic()
            with self._captures.held_back() as is_capturing:
                if is_capturing:
                    return False
                position = self.own = self._position(state)
            waits = [
                (name, history.waits_in)
                for name, history in position.groups.items()
                if history.waits_in is not None
            ]
            if state == WAITING and not waits:
                position.state = RUNNING
            self.positions.post(position, to_file or position.state != RUNNING)
            if position.state in (WAITING, CUT_OFF):
                self._mailbox.post(_WAITS, waits[0] if waits else ("", 0))
            self._posting.done(started)
        return True

    def _position(self, state: str) -> Position:
        since, now, ended = self._mailbox.since, self.marks[-1][1], dict(self.ended)
        position = Position(self.rank, self._size, since, time.time(), state, now, ended)
        stack = stacks.of_thread(self.loop_thread)
        records = torch_private.flight_records()
        position.has_recorder = bool(records) or not torch_private.issued_in(self._mailbox.world)
        recent = (record for record in records if record.time >= self._started_ns)
        groups, spans = torch_private.flight_groups(), list(labels.spans)
        PositionBuilder(position, stack).add(recent, groups, list(self.marks), spans)
        return position

    def compare(self, is_final: bool = False) -> None:
        """Compare all ranks' positions, and publish a mismatch once it has persisted long enough.

        With `is_final`, no position will change any more, so there is no need to wait.
        """
        with self._lock:
            started, positions = time.monotonic(), self.positions.read_all()
            mismatch = self._new_mismatch(positions)
            self._comparing.done(started)
            suspected_at, self._suspected_at = self._suspected_at or started, None
            if mismatch is None:
                return
            if not is_final and started - suspected_at < self._patience_for(mismatch):
                self._suspected_at = suspected_at
                return
            self._reported.add(topic := _topic_of(mismatch))
            if self._mailbox.read(topic) is None:
                self._mailbox.post(topic, self.rank)
                self.publish(messages.finding(mismatch, self._gaps(positions)))

    def _new_mismatch(self, positions: list[Position]) -> Mismatch | None:
        """Return the first mismatch to report, or None if there is none.

        One silent mismatch and one that hangs the job are reported, and none after the latter.
        """
        if _HANGING in self._reported:
            return None
        mismatches = comparison.mismatches(positions)
        return next((new for new in mismatches if _topic_of(new) not in self._reported), None)

    def _patience_for(self, mismatch: Mismatch) -> float:
        """Return for how many seconds a mismatch must persist before it is reported."""
        if mismatch.proof in (Proof.ENDED, Proof.CROSSED):
            return timeouts.settling
        lacks_ranks = sum(map(len, mismatch.sides)) < self._size
        return timeouts.stragglers if lacks_ranks and not mismatch.is_silent else 0.0

    @property
    def has_reported_a_hang(self) -> bool:
        """Return whether any rank has reported a mismatch that hangs the job."""
        return _HANGING in self._reported or self._mailbox.read(_HANGING) is not None

    def gaps(self) -> list[str]:
        """Return sentences on the ranks that cannot be compared, and on a store that is gone."""
        with self._lock:
            return self._gaps(self.positions.read_all())

    def _gaps(self, positions: list[Position]) -> list[str]:
        return messages.gaps(positions) + ([] if self._mailbox.has_store else [_NO_STORE])

    def _evidence_for_a_hang(self) -> dict[str, Any]:
        """Return a table of the ranks' positions for a hang's finding, with notes on gaps.

        Only ranks 0 and 1 read all positions, to spare the store. The others return an empty dict.
        """
        if self.rank > 1 or not self._lock.acquire(timeout=timeouts.settling):
            return {}
        try:
            self.post(WAITING)
            positions = self.positions.read_all()
            return {"lanes": messages.lanes_of_a_hang(positions), "notes": self._gaps(positions)}
        except Exception as error:  # the hang itself must still be reported
            return {"notes": [f"The ranks' positions could not be read ({error!r})."]}
        finally:
            self._lock.release()


def _topic_of(mismatch: Mismatch) -> str:
    return _SILENT if mismatch.is_silent else _HANGING
