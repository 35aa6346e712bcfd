"""Compares the ranks' positions. Within a group, collectives pair up by their number.

Different lines alone prove nothing, since a sender and its receivers, or a pipeline's stages, are
right to use them. The work is linear in the number of ranks.
"""

from __future__ import annotations

import enum
import itertools
import linecache
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from syncguard.base import stacks
from syncguard.base.stacks import Stack
from syncguard.detectors.ranks.position import (
    CUT_OFF,
    FAILED,
    WAITING,
    Call,
    Position,
    Progress,
    same_operator,
)

_MOST_LOOKED_AT = 64


class Proof(enum.Enum):
    DIFFERENT = "the collectives differ"
    CROSSED = "each waits in a group for the other"
    ENDED = "one has ended the loop"
    KEYS = "the same collective carries different keys"
    LINES = "the same reductions come in another order"


class Place(NamedTuple):
    """One rank at the point where the ranks part."""

    position: Position
    call: Call | None
    progress: Progress

    @property
    def stack(self) -> Stack:
        return self.position.frames(self.call.stack if self.call else self.position.stack)


@dataclass
class Parting:
    proof: Proof
    sides: list[list[Place]]
    """Ranks that agree, the most first."""
    before: Place | None = None
    """The last collective that all were in."""

    @property
    def is_silent(self) -> bool:
        return self.proof in (Proof.KEYS, Proof.LINES)


def partings(positions: Sequence[Position]) -> Iterator[Parting]:
    """Those that stop the job come first."""
    members: dict[str, list[Position]] = defaultdict(list)
    for position in positions:
        for name in position.groups:
            members[name].append(position)
    groups = [_Group(name, ranks) for name, ranks in members.items() if len(ranks) > 1]
    yield from filter(None, (each.different() for each in groups))
    yield from filter(None, (each.ended() for each in groups))
    yield from _crossed(groups)
    yield from filter(None, (each.mixed_up() for each in groups))


def sides_of(places: Sequence[Place]) -> list[list[Place]]:
    sides: dict[Hashable, list[Place]] = defaultdict(list)
    for place in places:
        call = place.call
        sides[(*call[:3], call.meaning) if call else stacks.innermost(place.stack)].append(place)
    return sorted(sides.values(), key=lambda side: -len(side))


def _shape(call: Call) -> tuple[str, str]:
    return same_operator(call.operator), call.size


class _Group:
    def __init__(self, name: str, ranks: list[Position]) -> None:
        self.name, self.ranks = name, ranks
        self.waiting = [each for each in ranks if self._waits(each)]
        kinds: dict[tuple[tuple[str, str], str, str], int] = {}
        seen: set[tuple[int, int]] = set()
        for position in ranks:
            keys = ((_shape(c), c.label, c.meaning) if c.meaning else None for c in position.calls)
            known = [*(-1 if k is None else kinds.setdefault(k, len(kinds)) for k in keys), -1]
            group = position.groups[name]
            seen.update(enumerate(map(known.__getitem__, group.calls), group.first))
        by_kind, by_number = list(kinds), defaultdict(list)
        for number, kind in seen:
            if kind >= 0:
                by_number[number].append(by_kind[kind])
        self._differing = {n: found for n, found in sorted(by_number.items()) if len(found) > 1}

    def _waits(self, position: Position) -> bool:
        is_open = position.groups[self.name].waits_in is not None
        return position.state == CUT_OFF or (position.state == WAITING and is_open)

    def awaited_by(self, position: Position) -> int:
        group = position.groups[self.name]
        return group.last if group.waits_in is None else group.waits_in

    def place(self, position: Position, number: int) -> Place | None:
        group = position.groups[self.name]
        if not group.first <= number <= group.last or group.calls[number - group.first] < 0:
            return None
        call, progress = (each[number - group.first] for each in (group.calls, group.progress))
        return Place(position, position.calls[call], position.progress[progress])

    def places(self, number: int) -> list[Place]:
        return list(filter(None, (self.place(each, number) for each in self.ranks)))

    def _parting(self, proof: Proof, number: int, others: Sequence[Place] = ()) -> Parting:
        before = next(iter(self.places(number - 1)), None)
        return Parting(proof, sides_of([*self.places(number), *others]), before)

    def different(self) -> Parting | None:
        for number, found in self._differing.items() if self.waiting else ():
            if len({shape for shape, _, _ in found}) > 1:
                while number - 1 in self._differing and not self._are_branches(number - 1):
                    number -= 1  # collectives that met by chance
                return self._parting(Proof.DIFFERENT, number)
        return None

    def behind(self, number: int) -> list[Position]:
        return [each for each in self.ranks if each.groups[self.name].last < number]

    def ended(self) -> Parting | None:
        if not self.waiting or any(each.uses_join for each in self.ranks):
            return None
        waiter = self.waiting[0]
        number = self.awaited_by(waiter)
        if (place := self.place(waiter, number)) is None:
            return None
        loop, run, batches = place.progress[:3]
        # A hook's collective may yet meet one that comes after the others' loop, unless it failed.
        failed_in_run = waiter.state == CUT_OFF and waiter.ended.get(loop, [0])[0] != run
        if not (place.progress.is_in_loop or failed_in_run):
            return None
        gone = [
            Place(each, None, place.progress._replace(batches=end[1], is_in_step=False))
            for each in self.behind(number)
            if each.state != FAILED and (end := each.ended.get(loop)) and end[0] == run
        ]
        return self._parting(Proof.ENDED, number, gone) if gone and batches else None

    def mixed_up(self) -> Parting | None:
        reductions = (
            (number, found)
            for number, found in self._differing.items()
            if len({shape for shape, _, _ in found}) == 1 and "reduce" in found[0][0][0]
        )
        for number, found in itertools.islice(reductions, _MOST_LOOKED_AT):
            if len({label for _, label, _ in found if label}) > 1:
                return self._parting(Proof.KEYS, number)
            if self._is_out_of_turn(number) and not self._are_branches(number):
                return self._parting(Proof.LINES, number)
        return None

    def _two_sides(self, number: int) -> tuple[Place, Place]:
        one, other, *_ = sides_of([p for p in self.places(number) if p.call and p.call.meaning])
        return one[0], other[0]

    def _is_out_of_turn(self, number: int) -> bool:
        """One rank issues the other's reduction too, elsewhere in the same batch."""
        for ours, theirs in itertools.permutations(self._two_sides(number)):
            position, group = ours.position, ours.position.groups[self.name]
            assert ours.call is not None and theirs.call is not None
            same_batch = (
                position.calls[call].meaning
                for call, progress in zip(group.calls, group.progress, strict=True)
                if call >= 0 and position.progress[progress][:3] == ours.progress[:3]
            )
            if ours.call.meaning != theirs.call.meaning and theirs.call.meaning in same_batch:
                return True
        return False

    def _are_branches(self, number: int) -> bool:
        """Two calls with an `else` between them, and no other call like them, are meant to meet."""
        one, other = self._two_sides(number)
        for ours, theirs in zip(one.stack, other.stack, strict=False):
            if ours != theirs:
                low, high = sorted((ours.line, theirs.line))
                lines = [each.strip() for each in linecache.getlines(ours.file)[low : high - 1]]
                return (
                    (ours.file, ours.function) == (theirs.file, theirs.function)
                    and any(each.startswith(("else:", "elif ")) for each in lines)
                    and not any("reduce" in each for each in lines)
                )
        return False


def _crossed(groups: Sequence[_Group]) -> Iterator[Parting]:
    """Two ranks are each blocked in a collective that the other has not come to."""
    blocked: dict[int, tuple[_Group, int, Place]] = {}
    for group in groups:
        for each in group.waiting:
            number = group.awaited_by(each)
            if each.groups[group.name].is_blocked and (place := group.place(each, number)):
                blocked[each.rank] = group, number, place
    firsts = {(group.name, number): place for group, number, place in blocked.values()}
    for (name, number), place in firsts.items():
        ours = place.position
        for theirs in blocked[ours.rank][0].behind(number):
            other, awaited, _ = blocked.get(theirs.rank, (None, 0, None))
            is_member = other is not None and other.name != name and other.name in ours.groups
            if other is not None and is_member and ours.groups[other.name].last < awaited:
                sides = blocked[ours.rank][0].places(number), other.places(awaited)
                yield Parting(Proof.CROSSED, sorted(sides, key=lambda side: -len(side)))
                return
