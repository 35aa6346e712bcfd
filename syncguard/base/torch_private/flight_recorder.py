"""Reads torch's Flight Recorder, which keeps each rank's latest collectives."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from syncguard.base.torch_private.distributed import name_of_group, uses_nccl

_FLIGHT_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_FLIGHT_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
FLIGHT_RECORDER_VARIABLE = _FLIGHT_RECORDER_VARIABLES[1 if torch.__version__ < "2.8" else 0]
"""This environment variable sets the Flight Recorder's size in the installed torch."""


def turn_on_flight_recorder() -> None:
    """Give an older torch's Flight Recorder the size that it has by default from torch 2.11.

    Torch reads the setting as it makes its first process group.
    """
    if torch.__version__ < "2.11" and not any(map(os.getenv, _FLIGHT_RECORDER_VARIABLES)):
        os.environ[FLIGHT_RECORDER_VARIABLE] = "2000"


def _flight_recorder_is_on() -> bool:
    """Return whether the Flight Recorder is known to be on, and safe to read.

    That is known only where it is on by default, since a variable may have been set too late.
    """
    size = next(filter(None, map(os.getenv, _FLIGHT_RECORDER_VARIABLES)), "2000")
    return torch.__version__ >= "2.11" and size != "0" and not _reading_nccl_is_unsafe()


def _reading_nccl_is_unsafe() -> bool:
    """Return whether dumping NCCL's entries could query an event that is being freed.

    It can before torch 2.14, unless torch caches its events.
    """
    frees_events = os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1").lower()[:1] in ("0", "n", "f")
    return frees_events and torch.__version__ < "2.14"


def _flight_dump(backend: str, entries: bool, frames: bool = False) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _FLIGHT_RECORDERS[backend], None)
    if entries and backend == "nccl" and _reading_nccl_is_unsafe():
        return {}
    return dict(pickle.loads(dump(entries, frames, False))) if dump else {}


def nccl_history() -> list[str] | None:
    """Return the names of this rank's NCCL operations, or None if some were not recorded."""
    entries = _flight_dump("nccl", entries=True).get("entries", [])
    is_whole = entries[0]["record_id"] == 0 if entries else _flight_recorder_is_on()
    return [entry["profiling_name"] for entry in entries] if is_whole else None


class FlightRecord(NamedTuple):
    """A `FlightRecord` describes one collective in the Flight Recorder."""

    group: str
    number: int
    """This is the collective's sequence number in its process group."""
    operator: str
    sizes: list[list[int]]
    dtype: str
    frames: list[tuple[str, int, str]]
    """This is the stack that issued the collective, as rows for `stacks.from_rows`."""
    time: int
    is_done: bool


def flight_groups() -> dict[str, str]:
    """Map each `FlightRecord.group` to a name that all the ranks of that group use."""
    configs = list(dist.distributed_c10d._world.pg_backend_config.items())
    return {
        f"{backend} {group.group_name}": f"{backend} {name_of_group(group)}"
        for group, config in configs
        for backend in _FLIGHT_RECORDERS
        if backend in config
    }


def _recording_backends() -> list[str]:
    return ["gloo", "nccl"] if uses_nccl() else ["gloo"]


def flight_status() -> list[tuple[int, int]]:
    """Return the sequence numbers of each group's last issued and last finished operation.

    This is quick, since it does not dump the Flight Recorder's entries.
    """
    dumps = (_flight_dump(backend, entries=False) for backend in _recording_backends())
    groups = (group for dump in dumps for group in dump.get("pg_status", {}).values())
    return [
        (int(g["last_enqueued_collective"]), int(g["last_completed_collective"])) for g in groups
    ]


def flight_records() -> list[FlightRecord]:
    """Return the collectives in the Flight Recorder, without sends and receives."""
    dumps = {
        backend: _flight_dump(backend, entries=True, frames=True)
        for backend in _recording_backends()
    }
    return [
        record
        for backend in dumps
        for record in records_in(backend, dumps[backend].get("entries", []))
    ]


def records_in(backend: str, entries: list[dict[str, Any]]) -> Iterator[FlightRecord]:
    """Yield the collectives among one backend's entries in the Flight Recorder.

    A gloo entry's `state` stays "scheduled" when it is done. An entry inside one of NCCL's
    coalesced launches never ends at all, but NCCL finishes a group's collectives in order.
    """

    def is_done(entry: dict[str, Any]) -> bool:
        return bool(entry["retired"] or entry["state"] == "completed")

    collectives = [entry for entry in entries if not entry["is_p2p"]]
    ended = (entry for entry in collectives if backend == "nccl" and is_done(entry))
    latest = {entry["process_group"][0]: entry["collective_seq_id"] for entry in ended}
    for entry in collectives:
        group, number = entry["process_group"][0], entry["collective_seq_id"]
        operator = entry["profiling_name"].partition(":")[2].partition(" ")[0]
        if operator not in ("", "coalesced", "send", "recv"):
            yield FlightRecord(
                f"{backend} {group}",
                number,
                operator,
                entry["input_sizes"],
                "".join(entry["input_dtypes"][:1]).lower(),
                [(frame["filename"], frame["line"], frame["name"]) for frame in entry["frames"]],
                entry["time_created_ns"],
                is_done(entry) or number <= latest.get(group, 0),
            )
