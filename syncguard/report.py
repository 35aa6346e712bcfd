"""What a guard has found, and how much it has looked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from syncguard.findings import Finding

renderers: dict[str, Callable[[Report], str]] = {}
"""These render a report as "text" and as "html". They need this module, so the package's
`__init__` puts them here."""


@dataclass
class Coverage:
    """The facts behind the closing summary. Not part of the public interface."""

    steps: int = 0
    """Real steps seen, checked or not."""
    iterations: dict[str, int] = field(default_factory=dict)
    """The same by loop, and below how many of them were recorded, and how many replayed."""
    watched: dict[str, int] = field(default_factory=dict)
    replayed: dict[str, int] = field(default_factory=dict)
    suspects: int = 0
    """Pairs of lines that a recording shows to be unordered, but not to be a race."""
    suspect_lines: list[str] = field(default_factory=list)
    """The first of those pairs, each as "a.py:10 and b.py:20"."""
    probes: int = 0
    """Loader probes, which only summaries of version 0.1.0 have."""
    methods: list[str] = field(default_factory=list)
    """How CUDA work was intercepted: "launches" (CUPTI), "operators" (the fallback) or both."""
    no_cuda_reason: str = ""
    """Why checks saw no CUDA work, such as "the step ran on the CPU"."""
    noise: float = 0.0
    """The largest relative difference between synchronized replays in a compared value."""
    noisy_values: int = 0
    compared_values: int = 0
    not_compared: list[str] = field(default_factory=list)
    """Values left out because they depend on time."""
    unconfirmed: int = 0
    """Differences that repeated but failed their control, and so gave no finding."""
    limits: list[str] = field(default_factory=list)
    """What this run could not look at, a short phrase each."""
    notes: list[str] = field(default_factory=list)
    """These are whole sentences on things that are worth knowing, and may well be meant."""
    repeats: int = 0
    """Times that a finding which was already reported came back."""
    ignored: int = 0
    unused_rules: list[str] = field(default_factory=list)
    thinned: list[str] = field(default_factory=list)
    """These short phrases name work that was done less often, to keep within the budget."""
    check_seconds: float = 0.0
    """All of the guard's work took this long, checks and the rest."""
    costs: dict[str, float] = field(default_factory=dict)
    """This divides `check_seconds` by activity."""
    wall_seconds: float = 0.0
    snapshot_bytes: int = 0
    """The largest snapshot held on the GPU."""
    stood_down: str = ""
    """The guard's own error, if one disabled its checks."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """Fill in the fields that a `Report` lacks if an earlier release pickled it."""
        vars(self).update(vars(Coverage()), **state)


@dataclass
class Report:
    """The findings so far, and what was checked to get them."""

    findings: list[Finding] = field(default_factory=list)
    checks: int = 0
    """How many checks ran."""
    skipped: dict[str, int] = field(default_factory=dict)
    """Why checks did not run, each reason with its count."""
    cuda_checked: bool = False
    """Whether any check or recording saw CUDA work that could have raced."""
    _coverage: Coverage = field(default_factory=Coverage, repr=False)

    def __str__(self) -> str:
        return renderers["text"](self)

    def _repr_html_(self) -> str:
        return renderers["html"](self)
