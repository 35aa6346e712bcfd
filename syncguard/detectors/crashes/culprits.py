"""Decides what the progress markers prove about a fault, and turns launches into sites."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from syncguard.base import stacks
from syncguard.detectors.crashes.launch_log import Launch, LaunchLog
from syncguard.detectors.crashes.ring_buffer import Ring
from syncguard.findings import Site
from syncguard.reporting.text import counted

_MOST_CANDIDATES = 6


@dataclass(frozen=True)
class Marked:
    """`Marked` holds the one or few launches that the progress markers blame for a fault."""

    culprit: Launch | None = None
    """The markers leave no doubt that this launch failed."""
    candidates: Sequence[Launch] = ()
    """With no culprit, these are the few launches that are likely. No two share their line."""
    remark: str = ""
    """This is a sentence for the report, about other kernels that the markers could not rule out,
    or about why the markers identify no launch.
    """

    @property
    def turn(self) -> int:
        """Return the serial of the culprit's turn, or 0 if there is no culprit."""
        return self.culprit.turn if self.culprit else 0


def marked(log: LaunchLog, ring: Ring) -> Marked:
    """Return the launches that the markers blame for a fault, from turns that may be unfinished."""
    suspects, others, is_pinned_down = log.running(range(ring.finished, ring.started + 1))
    ordinary = f"{counted(len(others), 'ordinary kernel')} of torch or its libraries"
    if is_pinned_down:
        remark = f"On other streams, {ordinary} may have been running too." if others else ""
        return Marked(suspects[0], remark=remark)
    launches = suspects or others
    sites = {each: site_of("", each) for each in set(launches)}
    likely = list({(each.symbol, sites[each]): each for each in launches}.values())
    if not likely:
        return Marked(
            remark="They show no launch. Logging may have been off, to keep within the budget."
        )
    if len(likely) > _MOST_CANDIDATES:
        first, last = (stacks.location(sites[each]) for each in (likely[0], likely[-1]))
        return Marked(remark=f"It was one of {len(likely):,} kernels, from {first} to {last}.")
    remark = f"The markers do not rule out {ordinary}." if suspects and others else ""
    return Marked(candidates=likely, remark=remark)


def site_of(role: str, launch: Launch) -> Site:
    """Return a launch's site. A backward kernel with no line of the user's gets its forward one.

    A compiled function has no lines, so it is named, and the site is where it was called.
    """
    stack, operation = (*launch.stack, *launch.forward), [launch.name]
    if (compiled := stacks.compiled_function(stack)) is not None:
        operation.append(f"in compiled {compiled.function}")
        callers = stack[stack.index(compiled) + 1 :]
        stack = callers if any(stacks.is_users(frame.file) for frame in callers) else stack
    operation += ["in the backward pass"] * launch.is_backward
    return stacks.site_of(role, stack, ", ".join(operation))


def forward_site(launch: Launch) -> tuple[Site, ...]:
    """Return the site of a backward kernel's forward call, unless `site_of` gives that line."""
    own, forward = site_of("", launch), stacks.site_of("forward", launch.forward)
    is_users = any(stacks.is_users(frame.file) for frame in launch.stack)
    is_new = is_users and (own.file, own.line) != (forward.file, forward.line)
    return (forward,) if launch.forward and is_new else ()
