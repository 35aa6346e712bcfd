"""This module says how long ranks wait for one another. The values depend on each other."""

from dataclasses import dataclass


@dataclass
class Timeouts:
    """A `Timeouts` holds the waits and intervals of all work between ranks, in seconds."""

    rendezvous: float = 30.0
    """A rank waits this long for the others to come to a check, if they are in the same loop."""
    latecomers: float = 0.5
    """A rank waits this long, once, for another that is not in the loop or is past the check."""
    tick: float = 0.5
    """The thread that compares ranks looks at its own rank this often."""
    stall: float = 2.0
    """A rank whose collectives stand still for this long posts that it waits."""
    longest_stall: float = 10.0
    """The `stall` threshold grows with each stall that came to an end, up to this limit."""
    longest_stall_on_gloo: float = 3.0
    """This replaces `longest_stall` on gloo, where a process that aborts has only 6 s to report
    why."""
    settling: float = 4.0
    """A mismatch that is inferred from where the ranks are now must last this long to be reported,
    since their positions arrive late."""
    stragglers: float = 1.0
    """A mismatch is held back this long for the ranks that have not posted their positions."""
    deputy: float = 20.0
    """Rank 1 also compares the ranks' positions after this long in a collective, in case rank 0 is
    gone."""
    between_posts: float = 5.0
    """A rank that is making progress posts its position, or compares, at most this often."""
    between_urgent_posts: float = 10.0
    """During a stall, positions are posted and compared at least this often."""
    last_sample: float = 1.0
    """At a loop's end, rank 0 waits this long for the others' digests of their weights."""
    after_an_error: float = 0.5
    """A rank whose collective has failed waits this long between its looks at the others."""


timeouts = Timeouts()
