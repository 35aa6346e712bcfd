"""This module says how long ranks wait for one another. The values depend on each other."""

from dataclasses import dataclass


@dataclass
class Timeouts:
    """A `Timeouts` holds the waits and intervals of all work between ranks, in seconds."""

    rendezvous: float = 30.0
    """This is how many seconds a rank waits for the others to arrive at a check, if they are in the
    same loop."""
    latecomers: float = 0.5
    """This is how many seconds a rank waits, once, for another that is not in the loop or is past
    the check."""
    tick: float = 0.5
    """This is the interval, in seconds, at which the thread that compares ranks polls its own
    rank."""
    stall: float = 2.0
    """After this many seconds with no progress in its collectives, a rank posts that it is
    waiting."""
    longest_stall: float = 10.0
    """This is the upper limit, in seconds, of the `stall` threshold, which grows with each stall
    that came to an end."""
    longest_stall_on_gloo: float = 3.0
    """This limit, in seconds, replaces `longest_stall` on gloo, where a process that aborts has
    only 6 s to report why."""
    settling: float = 4.0
    """This is how many seconds a mismatch must last to be reported, if it is inferred from the
    ranks' current positions. Those positions arrive late."""
    stragglers: float = 1.0
    """This is how many seconds a mismatch's report waits for ranks that have not posted their
    positions."""
    deputy: float = 20.0
    """After this many seconds in a collective, rank 1 also compares the ranks' positions, in case
    rank 0 is gone."""
    between_posts: float = 5.0
    """This is the shortest interval, in seconds, at which a rank that is making progress posts its
    position or compares the ranks' positions."""
    between_urgent_posts: float = 10.0
    """During a stall, this is the longest interval, in seconds, at which positions are posted and
    compared."""
    last_sample: float = 1.0
    """This is how many seconds rank 0 waits, at a loop's end, for the other ranks' digests of their
    weights."""
    after_an_error: float = 0.5
    """This is how many seconds a rank whose collective has failed waits between its comparisons of
    the ranks' positions."""


timeouts = Timeouts()
