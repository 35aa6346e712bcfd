"""This module writes and reads the folder of results.

The folder has a file of findings for each rank, and a summary for each run and rank.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from syncguard.findings import ADVICE_KINDS, KINDS, Finding
from syncguard.report import Report
from syncguard.reporting import json_format, merging
from syncguard.reporting.json_format import StoredSummary, from_record, to_record
from syncguard.reporting.text import byte_size, listed, not_utf8

MAX_FILE_BYTES = 32 * 2**20
"""This is the largest size, in bytes, of a result file that is written or read. It keeps a job from
filling a disk, and a stray file from filling the memory."""

_FINDINGS = "findings-rank*.jsonl"
_SUMMARIES = "summary-rank*.json"
# A node that loses power can leave zeros where the end of a file was.
_PADDING = "\0\ufeff \t\r\n"
_KIND = re.compile(r'"kind":\s*"([a-z-]+)"')


def append_finding(dirpath: Path, rank: int, finding: Finding, run: Mapping[str, Any]) -> None:
    """Add a finding to a rank's file. A file that is full, or is not UTF-8, is left as it is."""
    line = json.dumps({**to_record(finding), "run": run}) + "\n"
    path = dirpath / f"findings-rank{rank}.jsonl"
    dirpath.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        size = file.tell()
        if size + len(line) >= MAX_FILE_BYTES:
            raise OSError(f"{path} has reached its limit of {byte_size(MAX_FILE_BYTES)}")
        is_cut_off = size > 0 and not _text(path).endswith("\n")  # as a crash leaves the last line
        file.write("\n" + line if is_cut_off else line)


def summary_path(dirpath: Path, rank: int, run_id: str) -> Path:
    run_name = re.sub(r"[^\w.-]", "_", run_id)
    return dirpath / f"summary-rank{rank}-{run_name}.json"


def write_summary(dirpath: Path, summary: StoredSummary, run: Mapping[str, Any]) -> None:
    """Replace the stored summary in one step, so that a reader never sees half of it."""
    path = summary_path(dirpath, summary.rank, summary.run_id)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    dirpath.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_text(json.dumps(json_format.summary_to_record(summary, run), indent=2) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class Folder:
    """A `Folder` holds everything that was read from a folder of results."""

    report: Report
    ranks: list[int]
    warnings: list[str]
    """Each of these sentences describes a damaged file or line that was skipped."""


def result_files(dirpath: Path) -> list[Path]:
    """Return the findings files and the summaries in a folder."""
    return [*_matching(dirpath, _FINDINGS), *_matching(dirpath, _SUMMARIES)]


def read_folder(dirpath: str | Path, run_ids: Collection[str] | None = None) -> Report:
    """Return one report for all ranks and runs in a folder, or for the runs in `run_ids`.

    A file that is too large, newer, not UTF-8 or not a result raises a ValueError that names it.
    """
    return load_folder(Path(dirpath), run_ids).report


def load_folder(dirpath: Path, run_ids: Collection[str] | None = None) -> Folder:
    """Read a folder as `read_folder` does, and also return its ranks and any warnings."""
    reader = _Reader({run_ids} if isinstance(run_ids, str) else run_ids)
    findings = [f for path in _matching(dirpath, _FINDINGS) for f in reader.findings(path)]
    summaries = [s for path in _matching(dirpath, _SUMMARIES) for s in reader.summaries(path)]
    by_rank = {
        rank: merging.merge([s.report for s in summaries if s.rank == rank], sum)
        for rank in sorted({summary.rank for summary in summaries})
    }
    report = merging.merge(list(by_rank.values()), max)
    report.findings = merging.distinct([*findings, *reader.lost_findings(findings)])
    unchecked = [rank for rank, part in by_rank.items() if not part.cuda_checked]
    if unchecked and report.cuda_checked:
        report._coverage.limits.append(f"CUDA work on rank {listed(unchecked, 8)}")
    return Folder(report, list(by_rank), reader.warnings)


def _matching(dirpath: Path, pattern: str) -> list[Path]:
    """Return the files that match a pattern, in the order of their ranks."""
    files = (path for path in dirpath.glob(pattern) if path.is_file())
    return sorted(files, key=lambda path: (_rank_of(path), path.name))


def _rank_of(path: Path) -> int:
    match = re.search(r"rank(\d+)", path.name)
    return int(match[1]) if match else 0


class _Reader:
    """A `_Reader` parses the files of one folder, and keeps track of what is damaged or lost."""

    def __init__(self, run_ids: Collection[str] | None) -> None:
        self._run_ids = run_ids
        self._mentioned: dict[str, int] = {}
        """This maps each kind that a cut-off line or a summary mentions to a rank that found it."""
        self.warnings: list[str] = []

    def findings(self, path: Path) -> Iterator[Finding]:
        for number, line in enumerate(_text(path).split("\n"), start=1):
            if line := line.strip(_PADDING):
                yield from self._finding(line, path, number)

    def _finding(self, line: str, path: Path, number: int) -> Iterator[Finding]:
        """Yield the finding on one line. A cut-off line gives a warning, and any other an error."""
        try:
            record = json.loads(line)
            finding = from_record(record)
            if self._wanted(json_format.run_id_of(record)):
                yield finding
        except json.JSONDecodeError:
            if not line.startswith("{"):
                raise ValueError(
                    f"Cannot read {path}, line {number}: each line must be one JSON object, "
                    f"but this one is {line!r:.40}."
                ) from None
            self.warnings.append(f"{path}, line {number} is cut off or damaged, and was skipped.")
            if self._run_ids is None and (kind := _KIND.search(line)):
                self._mentioned.setdefault(kind[1], _rank_of(path))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read {path}, line {number}: {error}.") from None

    def summaries(self, path: Path) -> Iterator[StoredSummary]:
        text = _text(path)
        try:
            summary = json_format.summary_from_record(json.loads(text.strip(_PADDING)))
        except json.JSONDecodeError:
            self.warnings.append(f"{path} is cut off or damaged, so its checks are not counted.")
            return
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read {path}: {error}.") from None
        if self._wanted(summary.run_id):
            for kind in summary.kinds:
                self._mentioned.setdefault(kind, summary.rank)
            yield summary

    def lost_findings(self, findings: list[Finding]) -> Iterator[Finding]:
        """Yield a placeholder for each bug whose record is gone, so damage never reads as clean."""
        present = {finding.kind for finding in findings}
        for kind, rank in self._mentioned.items():
            if kind in KINDS and kind not in ADVICE_KINDS and kind not in present:
                yield Finding(
                    kind=kind,
                    rank=rank,
                    message="The run found this, but its record is cut off or missing, "
                    "so its step and lines are unknown.",
                    fix="Read the finding in the job's stderr, or run the job again.",
                )

    def _wanted(self, run_id: str) -> bool:
        return self._run_ids is None or run_id in self._run_ids


def _text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"Cannot read {path}: it has {byte_size(size)}, and syncguard writes no file over "
            f"{byte_size(MAX_FILE_BYTES)}. Move it out of the folder."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: {not_utf8(error)}.") from None
