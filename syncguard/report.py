"""Defines the report of what a guard has found, and of how much it has looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from syncguard.findings import Finding

renderers: dict[str, Callable[[Report], str]] = {}
"""This maps "text" and "html" to the functions that render a report. They need this module, so the
package's `__init__` puts them here."""


@dataclass
class Coverage:
    """`Coverage` holds the facts behind the closing summary.

    It is not part of the public interface.
    """

    steps: int = 0
    """This counts the real steps, checked or not."""
    iterations: dict[str, int] = field(default_factory=dict)
    """This counts each loop's real steps.

    `watched` and `replayed` count its recorded and checked ones.
    """
    watched: dict[str, int] = field(default_factory=dict)
    replayed: dict[str, int] = field(default_factory=dict)
    suspects: int = 0
    """This counts the pairs of lines that a recording shows to be unordered, but not to be a race.
    """
    suspect_lines: list[str] = field(default_factory=list)
    """These are the first few unconfirmed pairs of lines, each as "a.py:10 and b.py:20"."""
    probes: int = 0
    """This counts probes of a loader, which only summaries of version 0.1.0 have."""
    methods: list[str] = field(default_factory=list)
    """This lists how CUDA work was intercepted: as "launches" (by CUPTI), as "operators", or
    both."""
    no_cuda_reason: str = ""
    """This says why no CUDA work was seen, such as "the step ran on the CPU"."""
    noise: float = 0.0
    """This is the largest relative difference in any value between synchronized replays."""
    noisy_values: int = 0
    compared_values: int = 0
    not_compared: list[str] = field(default_factory=list)
    """These values were left out of comparisons because they vary widely, as a timer does."""
    unconfirmed: int = 0
    """This counts the race searches in which a wrong result repeated, but no control replay with a
    sync confirmed a race. They gave no finding."""
    limits: list[str] = field(default_factory=list)
    """These short phrases describe the parts of the run that the guard could not check."""
    notes: list[str] = field(default_factory=list)
    """These sentences are the summary's notes, on things that are worth knowing but may be
    intended."""
    repeats: int = 0
    """This counts how often a finding that was already reported came back."""
    ignored: int = 0
    unused_rules: list[str] = field(default_factory=list)
    thinned: list[str] = field(default_factory=list)
    """These short phrases name work that was done less often, to keep within the budget."""
    check_seconds: float = 0.0
    """This is the total time, in seconds, of all the guard's work, and not only of its checks."""
    costs: dict[str, float] = field(default_factory=dict)
    """This maps each of the guard's activities to the seconds of `check_seconds` that it took."""
    wall_seconds: float = 0.0
    snapshot_bytes: int = 0
    """The largest snapshot took this many bytes on the GPU."""
    stood_down: str = ""
    """This describes the guard's own error that disabled a part of it, or is "" if there was
    none."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """Fill in the fields that a `Report` lacks if an earlier release pickled it."""
        vars(self).update(vars(Coverage()), **state)


@dataclass
class Report:
    """A `Report` holds a guard's findings so far, and what was checked to get them.

    `print(report)` shows all of them with the summary, and a notebook shows the report as HTML.
    """

    findings: list[Finding] = field(default_factory=list)
    """This lists each distinct `Finding` once, advice included."""
    checks: int = 0
    """This counts the checks that ran to their end."""
    skipped: dict[str, int] = field(default_factory=dict)
    """This maps each reason for which checks were skipped to their number."""
    cuda_checked: bool = False
    """This is true if any check or recording saw CUDA work that could have raced."""
    _coverage: Coverage = field(default_factory=Coverage, repr=False)

    def __str__(self) -> str:
        return renderers["text"](self)

    def _repr_html_(self) -> str:
        return renderers["html"](self)
