"""This module compares the ranks' positions. Within a group, collectives pair up by their number.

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
    UNKNOWN,
    WAITING,
    Collective,
    Position,
    Progress,
    operator_family,
)

# Each of these reductions costs a pass over the ranks, and a job whose ranks rightly use different
# lines has them in every step. A mix-up that recurs shows among the first few.
_MOST_REDUCTIONS_EXAMINED = 64


class Proof(enum.Enum):
    """A `Proof` names the evidence that ranks are out of step."""

    DIFFERENT = "the collectives differ"
    CROSSED = "each waits in a group for the other"
    ENDED = "one has ended the loop"
    KEYS = "the same collective carries different keys"
    LINES = "the same reductions come in another order"


class RankView(NamedTuple):
    """A `RankView` holds one rank's position, collective and progress at a point of comparison."""

    position: Position
    call: Collective | None
    """This is the collective that the rank has issued, or None if it is in no collective."""
    progress: Progress

    @property
    def stack(self) -> Stack:
        """Return the stack of the collective, or else that of the loop's thread."""
        return self.position.frames(self.call.stack if self.call else self.position.stack)


@dataclass
class Mismatch:
    """A `Mismatch` is a point at which the ranks provably do different things."""

    proof: Proof
    sides: list[list[RankView]]
    """Each side holds ranks that agree with one another. The largest side comes first."""
    before: RankView | None = None
    """This describes the last collective that the ranks issued together, or is None if unknown."""

    @property
    def is_silent(self) -> bool:
        """Return whether the job runs on with wrong values, where other mismatches hang it."""
        return self.proof in (Proof.KEYS, Proof.LINES)


class _Signature(NamedTuple):
    """A `_Signature` holds the parts of a collective that are compared between ranks."""

    operator: str
    size: str
    label: str
    code: str


def mismatches(positions: Sequence[Position]) -> Iterator[Mismatch]:
    """Yield the mismatches that these positions prove. Those that hang the job come first."""
    members: dict[str, list[Position]] = defaultdict(list)
    for position in positions:
        for name in position.groups:
            members[name].append(position)
    groups = [_GroupComparison(name, ranks) for name, ranks in members.items() if len(ranks) > 1]
    yield from filter(None, (group.different() for group in groups))
    yield from filter(None, (group.ended() for group in groups))
    yield from _crossed(groups)
    yield from filter(None, (group.mixed_up() for group in groups))


def sides_of(views: Sequence[RankView]) -> list[list[RankView]]:
    """Sort ranks into sets that do the same thing, the largest first."""
    sides: dict[Hashable, list[RankView]] = defaultdict(list)
    for view in views:
        if call := view.call:
            sides[call.operator, call.size, call.label, call.code].append(view)
        else:
            sides[stacks.innermost(view.stack)].append(view)
    return sorted(sides.values(), key=len, reverse=True)


def _can_pair_up(signatures: Sequence[_Signature]) -> bool:
    """Return whether the backend would run these collectives as one, with no error or hang."""
    return len({(signature.operator, signature.size) for signature in signatures}) == 1


def _disagreements(group: str, ranks: Sequence[Position]) -> dict[int, list[_Signature]]:
    """Map each sequence number at which the ranks' collectives differ to their signatures.

    The numbers are in ascending order.
    """
    ids: dict[_Signature, int] = {}  # numbers are quick to hash, and there may be millions

    def id_of(call: Collective) -> int:
        if not call.code:
            return UNKNOWN
        signature = _Signature(operator_family(call.operator), call.size, call.label, call.code)
        return ids.setdefault(signature, len(ids))

    seen: set[tuple[int, int]] = set()
    for position in ranks:
        table = [*map(id_of, position.calls), UNKNOWN]  # the index `UNKNOWN` picks the last item
        history = position.groups[group]
        seen.update(enumerate(map(table.__getitem__, history.calls), history.first))
    signatures, by_number = list(ids), defaultdict(list)
    for number, signature_id in seen:
        if signature_id != UNKNOWN:
            by_number[number].append(signatures[signature_id])
    return {number: found for number, found in sorted(by_number.items()) if len(found) > 1}


class _GroupComparison:
    """A `_GroupComparison` looks for each kind of mismatch among the ranks of one process group."""

    def __init__(self, name: str, ranks: list[Position]) -> None:
        self.name, self.ranks = name, ranks
        self.waiting = list(filter(self._waits, ranks))
        self._disagreements = _disagreements(name, ranks)

    def _waits(self, position: Position) -> bool:
        is_unfinished = position.groups[self.name].waits_in is not None
        return position.state == CUT_OFF or (position.state == WAITING and is_unfinished)

    def awaited_by(self, position: Position) -> int:
        """Return the number of the collective that a rank waits in, or has failed in."""
        history = position.groups[self.name]
        return history.last if history.waits_in is None else history.waits_in

    def view(self, position: Position, number: int) -> RankView | None:
        """Return a rank's collective and progress at a sequence number, or None if unknown."""
        history = position.groups[self.name]
        index = number - history.first
        if not history.first <= number <= history.last or history.calls[index] == UNKNOWN:
            return None
        call, progress = history.calls[index], history.progress[index]
        return RankView(position, position.calls[call], position.progress[progress])

    def views(self, number: int) -> list[RankView]:
        return list(filter(None, (self.view(position, number) for position in self.ranks)))

    def behind(self, number: int) -> list[Position]:
        """Return the ranks that have not yet issued the collective of this number."""
        return [position for position in self.ranks if position.groups[self.name].last < number]

    def _mismatch(self, proof: Proof, number: int, others: Sequence[RankView] = ()) -> Mismatch:
        before = next(iter(self.views(number - 1)), None)
        return Mismatch(proof, sides_of([*self.views(number), *others]), before)

    def different(self) -> Mismatch | None:
        """Find collectives of one number that cannot pair up, while some rank waits."""
        if not self.waiting:
            return None
        for number, signatures in self._disagreements.items():
            if not _can_pair_up(signatures):
                while number - 1 in self._disagreements and not self._are_branches(number - 1):
                    number -= 1  # these paired up by chance, so the ranks parted earlier
                return self._mismatch(Proof.DIFFERENT, number)
        return None

    def ended(self) -> Mismatch | None:
        """Find a rank that waits inside a loop for another that has ended that loop."""
        if not self.waiting or any(position.uses_join for position in self.ranks):
            return None
        waiter = self.waiting[0]
        number = self.awaited_by(waiter)
        if (view := self.view(waiter, number)) is None:
            return None
        loop, run, batches = view.progress.batch
        # A hook's collective may yet meet one that comes after the others' loop, unless it failed.
        failed_in_run = waiter.state == CUT_OFF and waiter.ended.get(loop, [0])[0] != run
        if not (view.progress.is_in_loop or failed_in_run):
            return None
        gone = [
            RankView(other, None, view.progress._replace(batches=end[1], is_in_step=False))
            for other in self.behind(number)
            if other.state != FAILED and (end := other.ended.get(loop)) and end[0] == run
        ]
        return self._mismatch(Proof.ENDED, number, gone) if gone and batches else None

    def mixed_up(self) -> Mismatch | None:
        """Find a reduction that succeeded, although the ranks put different things into it."""
        reductions = (
            (number, signatures)
            for number, signatures in self._disagreements.items()
            if _can_pair_up(signatures) and "reduce" in signatures[0].operator
        )
        for number, signatures in itertools.islice(reductions, _MOST_REDUCTIONS_EXAMINED):
            if len({signature.label for signature in signatures if signature.label}) > 1:
                return self._mismatch(Proof.KEYS, number)
            if self._is_out_of_turn(number) and not self._are_branches(number):
                return self._mismatch(Proof.LINES, number)
        return None

    def _two_sides(self, number: int) -> tuple[RankView, RankView]:
        """Return a rank from each of the two largest sets that agree at a sequence number."""
        comparable = [view for view in self.views(number) if view.call and view.call.code]
        one, other, *_ = sides_of(comparable)
        return one[0], other[0]

    def _is_out_of_turn(self, number: int) -> bool:
        """Return whether two ranks' reductions are in different orders from this number on.

        That is so if one rank issues the other's reduction later in the batch, where it pairs up
        with a different line. If it always pairs up with the same line, the two lines at this
        number are meant to pair up, as when a rank that has run out of batches sets the others'
        stop flag.
        """
        one, other = self._two_sides(number)
        return self._issues_later(one, other, number) or self._issues_later(other, one, number)

    def _issues_later(self, ours: RankView, theirs: RankView, number: int) -> bool:
        """Return whether one rank issues the other's reduction later in the batch, unmatched."""
        assert ours.call is not None and theirs.call is not None
        if ours.call.code == (code := theirs.call.code):
            return False
        for later in range(number + 1, ours.position.groups[self.name].last + 1):
            own, partner = self.view(ours.position, later), self.view(theirs.position, later)
            if own is None or own.call is None:
                continue
            if own.progress.batch != ours.progress.batch:
                break
            if own.call.code != code or partner is None or partner.call is None:
                continue
            if partner.call.code != code or partner.progress.batch != theirs.progress.batch:
                return True
        return False

    def _are_branches(self, number: int) -> bool:
        """Return whether the ranks' differing calls at this number are in two branches of one `if`.

        Calls like that are meant to pair up. They are recognized by an `else` between their lines,
        with no other reduction there.
        """
        one, other = self._two_sides(number)
        for ours, theirs in zip(one.stack, other.stack, strict=False):
            if ours != theirs:
                low, high = sorted((ours.line, theirs.line))
                between = [line.strip() for line in linecache.getlines(ours.file)[low : high - 1]]
                return (
                    (ours.file, ours.function) == (theirs.file, theirs.function)
                    and any(line.startswith(("else:", "elif ")) for line in between)
                    and not any("reduce" in line for line in between)
                )
        return False


class _Blocked(NamedTuple):
    """A `_Blocked` holds the group and sequence number of the collective a rank is stuck in."""

    group: _GroupComparison
    number: int


def _crossed(groups: Sequence[_GroupComparison]) -> Iterator[Mismatch]:
    """Find two ranks that are each blocked in a collective that the other has not come to."""
    blocked: dict[int, _Blocked] = {}
    positions: dict[int, Position] = {}
    for group in groups:
        for position in group.waiting:
            number = group.awaited_by(position)
            if position.groups[group.name].is_blocked and group.view(position, number):
                blocked[position.rank], positions[position.rank] = _Blocked(group, number), position
    one_rank_each = {collective: positions[rank] for rank, collective in blocked.items()}
    for ours, position in one_rank_each.items():
        for latecomer in ours.group.behind(ours.number):
            if (theirs := blocked.get(latecomer.rank)) is None or theirs.group is ours.group:
                continue
            history = position.groups.get(theirs.group.name)
            if history is not None and history.last < theirs.number:
                sides = [ours.group.views(ours.number), theirs.group.views(theirs.number)]
                yield Mismatch(Proof.CROSSED, sorted(sides, key=len, reverse=True))
                return
