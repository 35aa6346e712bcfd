"""Finds the operator or random generator that makes replays differ when there is no race."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from syncguard.base import stacks, torch_private
from syncguard.detectors.causes import cures
from syncguard.detectors.causes.experiments import CauseAnalysis, Inconclusive, experiment
from syncguard.detectors.causes.operators import OperatorOrigin, unnamed
from syncguard.detectors.causes.repeats import Repeats
from syncguard.detectors.causes.tape import Mark, OperatorCall, Root, Tape, TapeComparison, Why
from syncguard.findings import Finding, Site
from syncguard.replay.plan import NORMAL, SYNCHRONIZED, Plan, Trace
from syncguard.replay.replayer import ReplayObserver
from syncguard.replay.sketch import Values
from syncguard.replay.tolerance import FAINT
from syncguard.runtime.detector import CheckContext
from syncguard.state.digest import digest

_MOST_FINDINGS, _MOST_SITES, _MOST_NAMES = 8, 3, 8
_LOSSES = ("output", "output['loss']")
_FROM_PYTHON = "Look for a generator with no seed, a clock, or a loop over a set."
_IN_A_KERNEL = "Look in the kernel for atomic additions, whose order changes their rounding."
_MESSAGES = {
    Why.ARGUMENTS: ("Python hands {} other values each time the step is run.", _FROM_PYTHON),
    Why.PATH: ("Python computes an input of {} in another way each time.", _FROM_PYTHON),
    Why.DRAWS: (
        "{} draws other numbers each time, from the same random state.",
        "Look for a generator that the step seeds from the system or from a clock.",
    ),
    Why.INPUT: (
        "An input of {} differs, though every operator before it gave the same bits. A custom or "
        "compiled kernel, or code outside torch, wrote it.",
        _IN_A_KERNEL,
    ),
    Why.ITSELF: ("{} gives other bits from the same inputs.", ""),
}


class NondeterminismAnalysis(CauseAnalysis):
    """This analysis finds the source of a difference between normal and synchronized replays.

    One replay runs each of torch's operators twice. If the step makes a generator with no seed,
    two more try it with one. Only if neither explains the difference are two replays taped.
    """

    name, part = "nondeterminism checks", "nondeterminism"
    subject = "why results vary"

    def has_reason(self, check: CheckContext) -> bool:
        is_explained = check.has_race or any(
            finding.kind == "uninitialized-read"
            for result in check.results
            for finding in result.findings
        )
        # Another rank's race would show here too, but not between synchronized replays.
        has_gpu_ranks = check.loop.coordinator.size > 1 and check.normal().trace.launches
        may_be_a_race = has_gpu_ranks and not check.loop.noise.levels
        return not (is_explained or may_be_a_race) and bool(_varying(check))

    def find(self, check: CheckContext) -> list[Finding]:
        varying, repeats, seeding = _varying(check), Repeats(), cures.Seeding()
        with seeding.applied(None):
            third = experiment(check, repeats.observing, varying, _quickest_in_order(check))
        findings = _repeated_operators(check, repeats)
        if seeding.stacks and _seconds_added_by(check, seeding.applied) is not None:
            findings.append(_unseeded(seeding))
        elif not (seeding.stacks or findings) and _is_rare_rounding(check, varying, third.values):
            self.put_off(check)
        elif seeding.stacks or not findings:
            try:
                findings += _first_to_differ(check, has_named_torchs=bool(findings))
            except Inconclusive:
                if not findings:
                    raise
        is_compiled = check.replayer.snapshot.graph.compiled
        # An error, which that setting may bring, must not cut a wrapper's backward pass short.
        if not is_compiled and not (dist.is_available() and dist.is_initialized()):
            findings = _with_deterministic_algorithms(check, findings)
        wants_determinism = (
            torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        )
        shared = {
            "values": varying[:_MOST_NAMES],
            "value_count": len(varying),
            "wants_determinism": wants_determinism,
        }
        return [replace(found, evidence={**found.evidence, **shared}) for found in findings]


def _quickest_in_order(check: CheckContext) -> Plan:
    """Return a plan under which no kernel can overtake another. One stream needs no syncs."""
    return NORMAL if len(check.normal().trace.handles) <= 1 else SYNCHRONIZED


def _varying(check: CheckContext) -> list[str]:
    """Return the names of the tensors that differ between the normal and synchronized replays.

    A scalar is left out, since it may be a timing, unless it is the loss.
    """
    assert check.reference is not None
    values = check.reference.values

    def counts(name: str) -> bool:
        form = values.form(name)
        is_tensor = isinstance(form, tuple) and form == check.normal().values.form(name)
        return is_tensor and (name in _LOSSES or values.scalar(name) is None)

    return list(filter(counts, values.distances(check.normal().values)))


def _is_rare_rounding(check: CheckContext, names: list[str], third: Values) -> bool:
    """Return whether two replays differ slightly, and a third has the very bits of one of them.

    Attention's backward pass varies like that. Two slow taped replays would probably agree too.
    """
    assert check.reference is not None
    earlier = check.reference.values, check.normal().values
    distances = earlier[0].distances(earlier[1])
    is_slight = statistics.median(distances[name] for name in names) <= FAINT
    repeats_one = any(each.distances(third).keys().isdisjoint(names) for each in earlier)
    return check.loop.adapter.has_real_steps and is_slight and repeats_one


def _finding(why: Why, name: str, sites: list[Site], **evidence: Any) -> Finding:
    message, fix = _MESSAGES[why]
    return Finding(
        kind="nondeterministic",
        message=message.format(name),
        fix=fix,
        sites=tuple(sites),
        evidence={"cause": why.name.lower(), **evidence},
    )


def _repeated_operators(check: CheckContext, repeats: Repeats) -> list[Finding]:
    """Return a finding for each operator and line whose two runs differed, largest gap first."""
    paths = check.replayer.snapshot.graph.layers
    by_line: dict[Hashable, list[tuple[float, str, Site]]] = defaultdict(list)
    for name, origin, share in repeats.varying():
        site = origin.site("varies", name, paths)
        line = site.operation, site.file, site.line, site.innermost_line
        by_line[line].append((share, name, site))
    worst = [max(calls, key=lambda call: call[0]) for calls in by_line.values()]
    return [
        _finding(Why.ITSELF, name, [site], varies_by=f"{share:.1e} of its largest value")
        for share, name, site in sorted(worst, key=lambda call: -call[0])[:_MOST_FINDINGS]
    ]


def _unseeded(seeding: cures.Seeding) -> Finding:
    by_line: dict[Hashable, Site] = {}
    for stack in seeding.stacks:
        site = stacks.site_of("no seed", stack)
        by_line.setdefault((site.file, site.line, site.innermost_line), site)
    return Finding(
        kind="nondeterministic",
        message="The step draws from a random generator that it makes with no seed.",
        fix="Make that generator once, with a seed. With a fixed seed, two replays agreed.",
        sites=tuple(by_line.values())[:_MOST_SITES],
        evidence={"cause": Why.ARGUMENTS.name.lower()},
    )


def _first_to_differ(check: CheckContext, has_named_torchs: bool) -> list[Finding]:
    """Compare two replays, operator by operator, and return a finding for the first difference.

    After the first difference all else differs, so there is one finding at most.

    Args:
        check: The running check.
        has_named_torchs: One of torch's own operators has a finding already, and needs no other.
    """
    (earlier, _), (later, trace) = _taped(check), _taped(check)
    comparison = TapeComparison(earlier, later, _digests_differ)
    has_ranks = check.loop.coordinator.size > 1
    for entry in comparison.differing():
        if has_ranks and _is_collective(entry):  # its result may still have been on its way
            continue
        root = comparison.root_of(entry)
        if has_ranks and _may_be_another_ranks(root):
            raise Inconclusive(
                "they first differ after a collective, so the cause may be elsewhere"
            )
        if root.why is Why.ITSELF and root.entry.operator.namespace == "aten":
            if has_named_torchs:
                return []
            if root.entry is not entry:  # the input that differs may be a workspace
                root = root._replace(entry=entry)
        if root.why not in (Why.ARGUMENTS, Why.PATH) or entry.elements > 1:  # or it may be a timer
            return [_explained(check, root, trace)]
    return []


def _is_collective(entry: OperatorCall) -> bool:
    return entry.operator.namespace in torch_private.COLLECTIVE_NAMESPACES


def _may_be_another_ranks(root: Root) -> bool:
    """Return whether a collective can have brought a difference in from another rank.

    That is ruled out for one of torch's operators whose inputs were the same. A custom operator
    may have a collective inside.
    """
    had_equal_inputs = root.why in (Why.ITSELF, Why.DRAWS)
    if had_equal_inputs and root.entry.operator.namespace == "aten":
        return False
    return had_equal_inputs or root.entry.follows_collective


def _taped(check: CheckContext) -> tuple[list[OperatorCall], Trace]:
    entries: list[OperatorCall] = []
    plan = replace(SYNCHRONIZED, describe=True)
    return entries, experiment(check, Tape(digest, [entries]).observing, plan=plan).trace


def _digests_differ(one: Mark, other: Mark) -> bool:
    return one is not None and other is not None and one.item() != other.item()


def _explained(check: CheckContext, root: Root, trace: Trace) -> Finding:
    """Return the finding for the operator call at which two replays begin to differ.

    If an input differs, the finding also names the latest kernels that ran outside any operator
    since that input was written, because they may have changed it.
    """
    entry, paths = root.entry, check.replayer.snapshot.graph.layers
    role = "varies" if root.why in (Why.ITSELF, Why.DRAWS) else "differs"
    sites = [entry.origin.site(role, entry.name, paths)]
    if root.why is Why.INPUT:
        between = trace.launches[root.writer.launch if root.writer else 0 : entry.launch]
        kernels = (
            OperatorOrigin(trace.origin(launch)[0], launch.module) for launch in unnamed(between)
        )
        launched = list(dict.fromkeys(kernel.site("launched", "", paths) for kernel in kernels))
        sites = [*launched[-_MOST_SITES:], *sites]
    if root.why is Why.ARGUMENTS and entry.numbers != root.twin.numbers:
        given = f"{root.twin.numbers}, and then {entry.numbers}"
        return _finding(root.why, entry.name, sites, given=given)
    return _finding(root.why, entry.name, sites)


def _seconds_added_by(check: CheckContext, cure: ReplayObserver) -> float | None:
    """Return how much longer a cure makes the step, or None if its results still vary.

    Two synchronized replays are compared. In any other, a replay's slow host would hide the GPU's
    added work.
    """
    assert check.reference is not None
    names = _varying(check)
    try:
        first = experiment(check, cure, names, _quickest_in_order(check))  # it also loads kernels
        second = experiment(check, cure, names)
    except Inconclusive:
        return None
    if first.values.distances(second.values):
        return None
    return second.trace.seconds - check.reference.trace.seconds


def _with_deterministic_algorithms(check: CheckContext, findings: list[Finding]) -> list[Finding]:
    """Try torch's deterministic algorithms, and add the result to the findings they may cure."""
    curable = [found for found in findings if found.evidence["cause"] == Why.ITSELF.name.lower()]
    if not curable:
        return findings
    if (added := _seconds_added_by(check, cures.deterministic_algorithms)) is not None:
        cost = f"about {1e3 * added:,.0f} ms longer" if added >= 1e-3 else "no longer"
        fix = (
            "Call torch.use_deterministic_algorithms(True). With it, two replays agreed, and one "
            f"took {cost}."
        )
        return [replace(found, fix=fix) if found in curable else found for found in findings]
    tried = {
        "tried": ["torch.use_deterministic_algorithms(True): the step raises, or still varies"]
    }
    return [replace(f, evidence={**f.evidence, **tried}) if f in curable else f for f in findings]
