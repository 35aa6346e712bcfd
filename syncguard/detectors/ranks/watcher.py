"""One thread for each process, which posts its rank's position and, on rank 0, compares them all.

It outlives the guard's runs, since the rank at fault may have left its loop. Outside a run a rank
touches the store only while it waits in a collective, because the store's host may have exited.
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
from syncguard.detectors.ranks.captures import Captures
from syncguard.detectors.ranks.comparison import Proof
from syncguard.detectors.ranks.exchange import Exchange
from syncguard.detectors.ranks.lingering import aborts_delayed
from syncguard.detectors.ranks.position import CUT_OFF, RUNNING, WAITING, Filler, Position, Progress
from syncguard.distributed import labels
from syncguard.distributed.timeouts import timeouts
from syncguard.findings import Finding

_SHARE, _SHARE_WHEN_STALLED = 0.002, 0.01
_NO_STORE = "The process group's store is gone, so only the files in this folder were compared."


class _Pace:
    """Keeps some work within a share of the time."""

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


class Watcher:
    _current: Watcher | None = None
    _since = time.time()

    @classmethod
    def current(cls) -> Watcher | None:
        """None for a single process."""
        if cls._current is not None and not cls._current._is_current:
            cls._current._close()
        if cls._current is None and has_ranks():
            cls._current = Watcher()
        return cls._current

    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._world = dist.group.WORLD
        self.exchange = Exchange(self._since)
        self.publish: Callable[[Finding], None] = lambda finding: None
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self.runs = 0
        """How many are open."""
        self.is_checking = False
        self.is_cut_off = False
        """While it is, no later position replaces the one that says so."""
        self.thread = threading.get_ident()
        self.marks: deque[tuple[int, Progress]] = deque([(time.time_ns(), Progress())], 4096)
        self.ended: dict[str, list[int]] = {}
        self.own: Position | None = None
        self._born = time.time_ns()
        self._status: Any = None
        self._moved_at, self._has_posted_stall = time.monotonic(), False
        self._stall_s, self._longest_stall_s = timeouts.stall, timeouts.longest_stall
        self._undo = ExitStack()
        self._captures = Captures()
        if torch_private.uses_nccl():
            self._undo.enter_context(self._captures.followed())
        else:
            self._undo.enter_context(aborts_delayed())
            self._longest_stall_s = timeouts.longest_stall_on_gloo
        self._posting, self._comparing = _Pace(), _Pace()
        self._alarm: Any = None
        self._suspected_at: float | None = None
        self._told: set[bool] = set()
        self._is_behind = False
        self._undo.enter_context(patched(process, "holds_up_a_rank", self._holds_up_a_rank))
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name=OWN_THREAD, daemon=True)
        self._thread.start()
        atexit.register(self._close)

    @property
    def _is_current(self) -> bool:
        return has_ranks() and dist.group.WORLD is self._world

    def _close(self) -> None:
        """A daemon that is inside the store as Python exits would abort the process."""
        self._stop.set()
        self._undo.close()
        atexit.unregister(self._close)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeouts.stall)
        if Watcher._current is self:
            Watcher._current, Watcher._since = None, time.time() - timeouts.stall

    def _holds_up_a_rank(self) -> bool:
        """It may have caught up since the last tick."""
        return self._is_behind and torch_private.flight_status() == self._status

    def _watch(self) -> None:
        health.start_own_thread()
        try:
            while not self._stop.wait(timeouts.tick) and self._is_current:
                with self._lock:
                    self._tick()
        except Exception as error:
            if self._is_current:
                self.on_failure(error)
                return
        self._close()

    def _tick(self) -> None:
        now, status = time.monotonic(), torch_private.flight_status()
        if status != self._status or self.is_checking:
            if self._has_posted_stall:
                self._stall_s = min(
                    max(self._stall_s, 1.5 * (now - self._moved_at)), self._longest_stall_s
                )
            self._status, self._moved_at, self._has_posted_stall = status, now, False
            self._is_behind = False
            if self.own is not None and self.own.state == WAITING:
                self.own.state = RUNNING
                self.exchange.post(self.own, to_file=True)
        is_stalled = now - self._moved_at >= self._stall_s
        is_news = is_stalled and not self._has_posted_stall
        may_post = self.runs or (is_news and any(issued > done for issued, done in status))
        is_busy = self.is_checking or self.is_cut_off
        if may_post and not is_busy and self._posting.is_due(is_urgent=is_news):
            has_posted = self.post(WAITING if is_stalled else RUNNING, to_file=is_news)
            self._has_posted_stall = is_stalled and (has_posted or self._has_posted_stall)
        if self.runs and self._has_posted_stall and self.own is not None:
            _, (group, number) = self.exchange.heard("waits") or (0, ("", 0))
            self._is_behind = group in self.own.groups and self.own.groups[group].last < number
        is_waiting = self.own is not None and self.own.state == WAITING
        if self.rank == 1 and is_waiting and self.has_told:  # while the store is still there
            self._told.add(False)
        if self.rank == 0 or (
            self.rank == 1 and is_waiting and now - self._moved_at > timeouts.deputy
        ):
            alarm = self.exchange.heard("waits")
            is_urgent = alarm != self._alarm or self._suspected_at is not None or is_waiting
            if (is_urgent or self.runs) and self._comparing.is_due(is_urgent):
                self._alarm = alarm
                self.compare()

    def post(self, state: str, to_file: bool = False) -> bool:
        """Post this rank's position and return True, unless a CUDA graph is being captured.

        `WAITING` holds only if a collective is unfinished.
        """
        with self._lock:
            started = time.monotonic()
            with self._captures.held_back() as is_capturing:
                if is_capturing:
                    return False
                position = self.own = self._position(state)
            waits = [(n, g.waits_in) for n, g in position.groups.items() if g.waits_in is not None]
            if state == WAITING and not waits:
                position.state = RUNNING
            self.exchange.post(position, to_file or position.state != RUNNING)
            if position.state in (WAITING, CUT_OFF):
                self.exchange.say("waits", waits[0] if waits else ("", 0))
            self._posting.done(started)
        return True

    def _position(self, state: str) -> Position:
        now, ended = self.marks[-1][1], dict(self.ended)
        position = Position(self.rank, self._size, self._since, time.time(), state, now, ended)
        stack = stacks.of_thread(self.thread)
        records = torch_private.flight_records()
        position.has_recorder = bool(records) or not torch_private.issued_in(self._world)
        recent = (each for each in records if each.time >= self._born)
        groups, spans = torch_private.flight_groups(), list(labels.spans)
        Filler(position, stack).add(recent, groups, list(self.marks), spans)
        return position

    def compare(self, is_final: bool = False) -> None:
        """`is_final`: no rank's position will change any more."""
        with self._lock:
            started, positions = time.monotonic(), self.exchange.positions()
            found = (
                each for each in comparison.partings(positions) if each.is_silent not in self._told
            )
            parting = None if False in self._told else next(found, None)
            self._comparing.done(started)
            suspected_at, self._suspected_at = self._suspected_at, None
            if parting is None:
                return
            self._suspected_at = suspected_at or started
            if not is_final and started - self._suspected_at < self._patience_for(parting):
                return
            self._suspected_at = None
            self._told.add(parting.is_silent)
            if not self.exchange.heard(topic := f"told {parting.is_silent}"):
                self.exchange.say(topic, self.rank)
                self.publish(messages.mismatch(parting, self._gaps(positions)))

    def _patience_for(self, parting: comparison.Parting) -> float:
        if parting.proof in (Proof.ENDED, Proof.CROSSED):
            return timeouts.settling
        lacks_ranks = sum(map(len, parting.sides)) < self._size
        return timeouts.stragglers if lacks_ranks and not parting.is_silent else 0.0

    @property
    def has_told(self) -> bool:
        return False in self._told or bool(self.exchange.heard("told False"))

    def _gaps(self, positions: list[Position]) -> list[str]:
        return messages.gaps(positions) + [_NO_STORE] * (not self.exchange.has_store)

    def gaps(self) -> list[str]:
        """What cannot be compared."""
        with self._lock:
            return self._gaps(self.exchange.positions())

    def whereabouts(self) -> dict[str, Any]:
        """Every rank's position, for a hang. Two ranks at most read them all."""
        if self.rank > 1 or not self._lock.acquire(timeout=timeouts.settling):
            return {}
        try:
            self.post(WAITING)
            positions = self.exchange.positions()
            return {"lanes": messages.whereabouts(positions), "notes": self._gaps(positions)}
        except Exception as error:  # the hang itself must still be reported
            return {"notes": [f"The ranks' positions could not be read ({error!r})."]}
        finally:
            self._lock.release()
