"""Describes the step that a finding about bad values speaks of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from syncguard.findings import Finding
from syncguard.retry import saved_batch
from syncguard.retry.saved_batch import StepRecord
from syncguard.runtime.recent.samples import Samples
from syncguard.runtime.recent.step_history import Record


@dataclass(frozen=True)
class Subject:
    """A `Subject` is the step that a finding speaks of, with its batch and its samples."""

    step: StepRecord | None
    batch: Any = None
    """This is the batch as `saved_batch.plain` gives it."""
    samples: Samples | None = None
    was_overwritten: bool = False
    """This is true if the batch was written to in place, so it may differ from the loader's."""

    @classmethod
    def of(cls, record: Record) -> Subject:
        step = StepRecord(record.serial, record.loop, record.step.number, record.step.batch_index)
        if (backup := record.backup) is None:
            return cls(step, None, record.samples)
        return cls(step, saved_batch.plain(backup.batch), record.samples, backup.was_overwritten)

    def about_samples(self, rows: Sequence[int]) -> dict[str, Any]:
        if self.samples is None:
            return {}
        return self.samples.evidence(rows, saved_batch.row_count(saved_batch.fields(self.batch)))

    def stamp(self, finding: Finding) -> Finding:
        if (step := self.step) is None:
            return finding
        return replace(finding, loop=step.loop, step=step.number, batch_index=step.batch_index)
