"""This module writes a run's journal, and reads the journals of a folder."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from syncguard.journal.entries import FORMAT, Entry, Header, Steps
from syncguard.reporting import folders
from syncguard.reporting.text import not_utf8

_PATTERN = "journal-rank*.jsonl"
_WHEN_KEPT = (
    'One is kept for each training loop whose step the guard wraps, unless disable=["journal"].'
)
_LARGEST = 64 << 20  # several times what the longest run writes
_WRITE_EVERY_S = 5.0
_ENTRY = msgspec.json.Decoder(Entry)


class JournalError(ValueError):
    """A `JournalError` says which journal is missing or cannot be read, and why."""


class Writer:
    """A `Writer` appends entries every few seconds. It keeps no file open for a fork to get."""

    def __init__(self, folder: Path, header: Header) -> None:
        self._path = folder / f"journal-rank{header.rank}-{time.time_ns()}.jsonl"
        self._waiting: list[Header | Entry] = [header]
        self._written_at = time.monotonic()

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        if time.monotonic() - self._written_at > _WRITE_EVERY_S:
            self.write()

    def write(self) -> None:
        """Append the entries that are waiting."""
        waiting, self._waiting, self._written_at = self._waiting, [], time.monotonic()
        if waiting:
            with self._path.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(waiting))


@dataclass
class Journal:
    """A `Journal` holds one rank's entries, with those of any run that this one resumed."""

    header: Header
    entries: list[Entry] = field(default_factory=list)

    @property
    def steps(self) -> list[Steps]:
        return [entry for entry in self.entries if isinstance(entry, Steps)]


def folder_with_journals(folder: Path) -> Path:
    """Return the folder itself, or the guard's own inside a logger's folder."""
    if _has_journals(found := folders.guards_folder(folder, _has_journals)):
        return found
    hint = folders.where_else(folder, _has_journals) or _WHEN_KEPT
    raise JournalError(f"{folder} holds no journal. {hint}")


def _has_journals(folder: Path) -> bool:
    return any(folder.glob(_PATTERN))


def runs_in(folder: Path, most: int = 1) -> list[dict[int, Journal]]:
    """Return the journals of a folder's latest runs by rank, the latest run first."""
    by_rank: dict[int, list[tuple[float, Path]]] = defaultdict(list)
    for path in folder.glob(_PATTERN):
        header = _header_of(path)
        by_rank[header.rank].append((header.started, path))
    left = {rank: [path for _, path in sorted(found)] for rank, found in sorted(by_rank.items())}
    runs: list[dict[int, Journal]] = []
    while len(runs) < most and (ranks := [rank for rank, paths in left.items() if paths]):
        first = _take_latest(left[ranks[0]])
        others = (rank for rank in ranks[1:] if rank < first.header.ranks)
        runs.append({ranks[0]: first} | {rank: _take_latest(left[rank]) for rank in others})
    return runs


def latest_of(folder: Path, rank: int) -> Journal | None:
    """Return one rank's latest journal, without opening those of the other ranks."""
    paths = sorted(folder.glob(_PATTERN.replace("*", f"{rank}-*")))
    return _take_latest(paths) if paths else None


def _take_latest(paths: list[Path]) -> Journal:
    """Take the latest run's files off the list, and return them as one journal.

    A run that starts past step 1 was resumed, and continues the runs before it.
    """
    journal = _read(paths.pop())
    while paths and journal.entries and (start := journal.entries[0].step) > 1:
        journal.entries[:0] = [entry for entry in _read(paths.pop()).entries if entry.step < start]
    return journal


def _header_of(path: Path) -> Header:
    """Read a journal's first line, or raise a JournalError that says what is wrong."""
    try:
        if (size := path.stat().st_size) > _LARGEST:
            raise JournalError(f"{path} is too large for a journal: {size >> 20} MiB.")
        with path.open("rb") as file:
            fields = msgspec.json.decode(file.readline().decode("utf-8-sig"), type=dict)
        if fields.get("type") == "journal" and fields.get("format") != FORMAT:
            raise JournalError(
                f"{path} has format {fields.get('format')!r}, and this version reads format "
                f"{FORMAT}. Upgrade syncguard."
            )
        return msgspec.convert(fields, Header)
    except OSError as error:
        raise JournalError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise JournalError(f"{path} cannot be read: {not_utf8(error)}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise JournalError(f"{path} is not a SyncGuard journal: {error}.") from None


def _read(path: Path) -> Journal:
    """Read one file. A last line that a killed job did not finish is passed over."""
    journal = Journal(_header_of(path))
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True)[1:], start=2):
        try:
            journal.entries += [_ENTRY.decode(line)] if line.strip() else []
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if line.endswith((b"\n", b"\r")):
                raise JournalError(f"{path} is damaged at line {number}: {error}.") from None
    return journal
