"""This module renders a comparison of two runs as text, as JSON, and as a page with loss curves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from syncguard.journal import comparison
from syncguard.journal.comparison import Difference, RunComparison
from syncguard.journal.files import Journal
from syncguard.reporting import html
from syncguard.reporting.console import PREFIX
from syncguard.reporting.text import Row, labelled, listed, number, paragraphs, printable, wrapped

JSON_FORMAT = 1
_WIDTH, _HEIGHT = 720, 280
_ADVICE = {
    comparison.INITIAL_STATE: (
        "They start from different values.",
        "Seed before the model is built. After a resume, check that the checkpoint has these.",
    ),
    comparison.SAMPLE_ORDER: (
        "Their loaders give other samples.",
        "Seed the sampler or the DataLoader's generator. A resumed run must restore that too.",
    ),
    comparison.BATCH_CONTENTS: (
        "The batch holds other values.",
        "Look in the dataset, its transforms and the collate function for a generator with no "
        "seed, such as numpy.random.default_rng(), or for files that have changed.",
    ),
    comparison.RANDOM_STATE: (
        "The step draws other random numbers.",
        "Seed that generator, and look for a callback or an evaluation that draws from it in one "
        "run only. A resumed run must restore it.",
    ),
    comparison.HYPERPARAMETERS: (
        "The optimizer has other settings.",
        "Compare the optimizers and their schedulers. A resumed run must restore both.",
    ),
    comparison.COMPUTATION: (
        "The same inputs give another result, in this step or in the update before it.",
        "If the code and the settings are the same, look for a `nondeterministic` finding in "
        "`syncguard report`, or for a generator of the program's own.",
    ),
}
"""Each cause has a sentence on what it means, and one on what to try."""
_DRAWN_BATCH = (
    "A global generator differs too, and the transforms or the collate function may draw from it. "
    "Seed it, and keep num_workers the same. A resumed run must restore it before its first fetch."
)


def headline(result: RunComparison) -> str:
    """Return the sentence that says whether, where and why the runs differ."""
    if (first := result.first) is None:
        return (
            f"The runs agree as far as both go: steps {result.compared[0]} to {result.compared[1]}."
        )
    if not first.is_certain:
        return f"The runs part {_when(first)}: probably {first.cause}."
    return f"The runs part {_when(first)}: {first.cause}. {_ADVICE[first.cause][0]}"


def _when(difference: Difference) -> str:
    rank = f", rank {difference.rank}" if difference.rank else ""
    if difference.after_step is not None and difference.after_step != difference.step:
        return f"after step {difference.after_step} and by step {difference.step}{rank}"
    return f"at step {difference.step} (batch {difference.batch_index}{rank})"


def rows(result: RunComparison, explanations: Sequence[str]) -> list[Row]:
    """Return the labelled rows below the headline.

    `explanations` name the runs' own findings that can make the same inputs give two results.
    """
    first, through = result.first, result.agree_through
    later = (f"{also.cause} {_when(also)}: {listed(also.differs, 4)}" for also in result.later)
    settings = (
        f"{name}: {ours} in A, {theirs} in B" for name, (ours, theirs) in result.settings.items()
    )
    lengths = "A ends at step {}, and B at step {}".format(*result.last_steps)
    found = [
        ("differs", listed(first.differs, 8) if first else ""),
        ("agree", f"through step {through}" if first and through is not None else ""),
        ("also", "\n".join(later)),
        ("lengths", lengths if len(set(result.last_steps)) > 1 else ""),
        ("settings", "\n".join(map(printable, settings))),
        ("found", "\n".join(map(printable, explanations))),
        ("note", "\n".join(map(printable, result.notes))),
        ("Try", _advice(first, result.later) if first else ""),
    ]
    return [(label, text) for label, text in found if text]


def _advice(first: Difference, later: Sequence[Difference]) -> str:
    """Return the advice for the runs' first difference.

    If the batch and a generator first differ at the same step, the generator may be the only cause,
    and the advice says so.
    """
    at_once = {also.cause for also in later if also.step == first.step}
    is_drawn = first.cause == comparison.BATCH_CONTENTS and comparison.RANDOM_STATE in at_once
    return _DRAWN_BATCH if is_drawn else _ADVICE[first.cause][1]


def as_text(result: RunComparison, explanations: Sequence[str], width: int = 0) -> str:
    title = wrapped(f"{PREFIX} {headline(result)}", width)
    return paragraphs(title, labelled(rows(result, explanations), width))


def as_record(result: RunComparison, explanations: Sequence[str]) -> dict[str, Any]:
    """Return the object that `syncguard compare --json` prints."""
    keys = ("cause", "step", "batch_index", "rank", "after_step", "differs", "is_certain")
    first = asdict(result.first) if result.first else {"differs": []}
    return {
        "format": JSON_FORMAT,
        "summary": headline(result),
        **{key: first.get(key) for key in keys},
        "agree_through": result.agree_through,
        "last_steps": result.last_steps,
        "also": [{key: getattr(also, key) for key in keys} for also in result.later],
        "settings": result.settings,
        "findings": explanations,
        "notes": result.notes,
    }


@dataclass(frozen=True)
class _Plot:
    """A `_Plot` maps steps and losses to the picture's coordinates."""

    curves: list[list[tuple[int, float]]]
    steps: tuple[int, int]
    losses: tuple[float, float]

    def x(self, step: int) -> float:
        return round(_WIDTH * (step - self.steps[0]) / (self.steps[1] - self.steps[0] or 1), 1)

    def points(self, curve: list[tuple[int, float]]) -> str:
        low, span = self.losses[0], self.losses[1] - self.losses[0] or 1
        return " ".join(f"{self.x(x)},{_HEIGHT * (1 - (y - low) / span):.1f}" for x, y in curve)


def _curve(journal: Journal, loop: int) -> list[tuple[int, float]]:
    """Return the step and the loss of each of a loop's entries that has a finite loss."""
    curve = []
    for entry in journal.steps:
        with suppress(ValueError):
            if entry.loop == loop and math.isfinite(loss := float(entry.loss)):
                curve.append((entry.step, loss))
    return curve


def as_page(
    result: RunComparison,
    explanations: Sequence[str],
    names: Sequence[object],
    runs: Sequence[Mapping[int, Journal]],
) -> str:
    """Return the comparison as an HTML page with loss curves, and with no script or link.

    The curves are those of the rank on which the runs first differ.
    """
    first = result.first
    rank, loop = (first.rank, first.loop) if first else (min(runs[0].keys() & runs[1].keys()), 0)
    curves = [_curve(run[rank], loop) for run in runs]
    plot = None
    if points := [*curves[0], *curves[1]]:
        steps, losses = zip(*points, strict=True)
        plot = _Plot(curves, (min(steps), max(steps)), (min(losses), max(losses)))
    return html.template("comparison.html").render(
        headline=headline(result),
        rows=rows(result, explanations),
        names=names,
        plot=plot,
        first=first,
        width=_WIDTH,
        height=_HEIGHT,
        number=number,
    )
