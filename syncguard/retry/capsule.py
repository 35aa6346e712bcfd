"""Writes and loads capsules: pickles of a failed step, for another process to run.

Writing one never reads the GPU. A capsule is one line of JSON that gives its format and versions,
then a pickle. It holds code, so it is for its owner's own use, with the same Python and torch.
"""

from __future__ import annotations

import importlib
import json
import linecache
import marshal
import math
import os
import pickle
import platform
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

from syncguard.base import stacks
from syncguard.base.patching import warnings_ignored
from syncguard.retry import frameworks, large_data, reducers, saved_batch, tracer
from syncguard.runtime.recent.batch_backup import MAX_BATCH_BYTES, TensorCopy
from syncguard.runtime.recent.step_history import Record
from syncguard.runtime.recent.steps import RecentSteps
from syncguard.runtime.recent.weight_backup import MAX_WEIGHT_BYTES, WeightBackup
from syncguard.state import memory
from syncguard.state.stop_types import is_standard, namespace_of

FORMAT = 1
FILE = "capsule.pkl"
MAX_OTHER_BYTES = 256 << 20
"""A capsule holds at most this many bytes besides weights and batches."""
_ALWAYS_COPIED_BYTES = 1 << 20
_LONGEST_HEADER = 1 << 24
# Names that stored capsules hold, and where those things are.
_MOVED = {
    "syncguard.crashes.capsule": "syncguard.retry.capsule",
    "syncguard.crashes.stand_ins": "syncguard.retry.reducers",
    "syncguard.detectors.crashes.retry.capsule": "syncguard.retry.capsule",
    "syncguard.detectors.crashes.retry.frameworks": "syncguard.retry.frameworks",
    "syncguard.detectors.crashes.retry.reducers": "syncguard.retry.reducers",
    "syncguard.replaying": "syncguard.base.process",
    "syncguard.steps": "syncguard.runtime.adapter",
    "syncguard.torch_private": "syncguard.base.torch_private",
    "lightning_syncguard.recipe": "lightning_syncguard.retry_step",
    "ignite_syncguard.runner": "ignite_syncguard.adapter",
}
_RENAMED = {"Recipe": "StandaloneStep", "Runner": "LoopAdapter"}


class CapsuleError(ValueError):
    """This error says that a capsule is missing, damaged, or was made by other versions."""


@dataclass
class Contents:
    """`Contents` holds a step, its batch and the random state in which to run it again."""

    run: Callable[[Any], Any]
    batch: Any
    generators: tuple[Any, ...] = ()
    attributes: list[tuple[object, dict[str, Any]]] = field(default_factory=list)
    trains: bool = True
    autocast: torch.dtype | None = None
    traces: tuple[tuple[Contents, tuple[str, ...]], ...] = ()
    """The retry looks for a NaN in these steps, each in the phases that are listed with it."""
    often_bad: tuple[str, ...] = ()
    """These are the paths of the batch's fields that were not finite in several recent batches. The
    step may well mask their bad values."""


def contents_of(
    recent: RecentSteps, record: Record, traces: Sequence[tuple[Record, Sequence[str]]] = ()
) -> Contents:
    """Build the capsule contents for a recent step: its callable, batch and random state.

    `traces` has the steps to look for a NaN in, each with the phases in which a NaN counts.
    """
    assert record.backup is not None
    adapter = record.step.adapter
    return Contents(
        adapter.standalone_step(record.step),
        record.backup.batch,
        record.generators,
        record.attributes,
        trains=adapter.guesses_loop or adapter.loop == "train",
        autocast=recent.autocast,
        traces=tuple((contents_of(recent, each), tuple(phases)) for each, phases in traces),
    )


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__)}


def write(
    folder: Path, contents: Contents, weights: WeightBackup, layers: Mapping[int, str] | None = None
) -> Path:
    """Write a capsule into a folder, whole or not at all, and return the file's path.

    `layers` maps the id of each module to its path in the model.
    """
    file = saved_batch.private_file(folder / FILE)
    try:
        with file:
            dump(file, contents, weights, layers or {})
    except BaseException:
        (folder / FILE).unlink()
        raise
    return folder / FILE


def dump(
    file: IO[bytes], contents: Contents, weights: WeightBackup, layers: Mapping[int, str]
) -> None:
    """Write a capsule to an empty file. Raises `PicklingError` as soon as it outgrows its cap."""
    header = {
        "format": FORMAT,
        **_versions(),
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "argv": list(map(str, sys.argv)),
        "modules": True,
    }
    # The last two fields are known only at the end, so they are given room now.
    width = file.write(json.dumps(header | {"compiled": False, "zeroed": sys.maxsize}).encode())
    file.write(b"\n")
    pickle.dump(_cell_sources(), file)
    pickler = _Pickler(_CappedFile(file), weights, contents)
    with ExitStack() as stack:
        for module in {*_running_modules(), *_generated_modules()}:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler.dump(contents)
        pickler.dump([(each, layers.get(id(each), "")) for each in pickler.modules])
    header |= {"compiled": pickler.compiled, "zeroed": pickler.zeroed}
    file.seek(0)
    file.write(json.dumps(header).encode().ljust(width))
    file.flush()


def path_of(descriptor: int) -> Path:
    """Return a path by which this process can open a file that may have no name."""
    return Path(f"/proc/self/fd/{descriptor}")


def read_header(path: Path) -> dict[str, Any]:
    """Return a capsule's header, or raise `CapsuleError` if it cannot run here.

    This loads no pickle.
    """
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(_LONGEST_HEADER))
        found = header["format"]
    except OSError as error:
        raise CapsuleError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise CapsuleError(f"{path} is not a SyncGuard capsule") from error
    if found != FORMAT:
        raise CapsuleError(f"{path} has format {found}, and this SyncGuard reads format {FORMAT}")
    for name, version in _versions().items():
        if header.get(name) != version:
            raise CapsuleError(
                f"{path} was made with {name} {header.get(name)} and this is {version}. "
                "A capsule runs only under the versions that made it."
            )
    return dict(header)


def about_weights(path: Path, taken_at: int | None) -> str:
    zeroed = read_header(path)["zeroed"]
    missing = f", and zeros for {zeroed} tensors that were not kept" if zeroed else ""
    return f"The retry had the weights of step {taken_at}{missing}."


def load(path: Path, device: torch.device) -> tuple[Contents, dict[torch.nn.Module, str]]:
    """Return a capsule's contents, and its modules with their paths if it has stored those."""
    header = read_header(path)
    for entry in reversed(header["path"]):
        if entry not in sys.path:  # another installation's adapters must not hide this one's
            has_adapters = Path(entry, "lightning_syncguard").is_dir()
            sys.path.insert(len(sys.path) if has_adapters else 0, entry)
    reducers.device = device
    sys.argv = header.get("argv", sys.argv)  # for a module that parses them as it is imported
    with path.open("rb") as file:
        file.readline()
        linecache.cache.update(pickle.load(file))
        unpickler = Unpickler(file)
        return unpickler.load(), dict(unpickler.load()) if header.get("modules") else {}


class Unpickler(pickle.Unpickler):
    """This unpickler also loads earlier releases' capsules, by redirecting names that moved."""

    def find_class(self, module: str, name: str) -> Any:
        if module in _MOVED:
            return super().find_class(_MOVED[module], _RENAMED.get(name, name))
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        return super().find_class(module, name)


def _import(name: str) -> types.ModuleType:
    """Import a module, or return `syncguard` in place of a submodule that it does not have.

    cloudpickle mistakes any `.device` in a function that uses `syncguard` for a submodule.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("syncguard."):
            raise
        return sys.modules["syncguard"]


def _running_modules() -> list[types.ModuleType]:
    """Return the user's modules that are still running their top level.

    Importing one would run the job again.
    """
    names, frame = set(), sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "<module>" and stacks.is_users(frame.f_code.co_filename):
            names.add(frame.f_globals.get("__name__"))
    names = (names | {"__mp_main__"}) - {"__main__"}
    modules = {sys.modules[name] for name in names if name in sys.modules}
    return [module for module in modules if module.__name__ != "__main__"]


def _generated_modules() -> Iterator[types.ModuleType]:
    """Yield the modules that were loaded from a file of another name, which no import would find.

    PyTorch Geometric makes one for each kind of layer.
    """
    for name, module in list(sys.modules.items()):
        namespace = namespace_of(module)
        file = os.path.basename(str(namespace.get("__file__")))
        is_source = file.endswith(".py") and namespace.get("__name__") == name != "__main__"
        is_misnamed = file not in ("__init__.py", f"{name.rpartition('.')[2]}.py")
        if is_source and is_misnamed and not is_standard(name):
            yield module


def _cell_sources() -> dict[str, Any]:
    """Return the source of a notebook's cells, which is in the line cache and nowhere else."""
    entries = list(linecache.cache.items())
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


class _CappedFile:
    """A capped file raises once a capsule outgrows its cap, or half of the disk's free space."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        disk = os.fstatvfs(file.fileno())
        self._disk_room = disk.f_bavail * disk.f_frsize // 2 if disk.f_blocks else sys.maxsize
        self._extra_room = MAX_WEIGHT_BYTES + 2 * MAX_BATCH_BYTES
        self.room = MAX_OTHER_BYTES

    def can_add(self, size: int) -> bool:
        return size <= self._extra_room

    def add(self, size: int) -> None:
        """Raise the file's cap by `size` bytes, for a weight or a field of a batch."""
        self._extra_room -= size
        self.room += size

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self.room, self._disk_room = self.room - size, self._disk_room - size
        if self.room < 0:
            raise pickle.PicklingError(
                f"it reaches over {MAX_OTHER_BYTES >> 20} MiB besides its weights and its batch"
            )
        if self._disk_room < 0:
            raise pickle.PicklingError("it would take over half of the disk's free space")
        return self._file.write(data)


class _Pickler(cloudpickle.Pickler):
    """This pickler takes GPU tensors from their host copies, and leaves data sets out."""

    def __init__(self, file: _CappedFile, weights: WeightBackup, contents: Contents) -> None:
        super().__init__(file)
        self._file, self._weights = file, weights
        self._mapped = large_data.MappedFiles()
        batches = [contents.batch, *(each.batch for each, _ in contents.traces)]
        with warnings_ignored():  # of arrays that are read-only
            self._needed = {large_data.extent_of(each) for _, each in saved_batch.fields(batches)}
        self.compiled = False
        self.modules: list[torch.nn.Module] = []
        self._buffers: set[int] = set()
        self.zeroed = 0
        """This counts the weights, fields and large arrays that the retry gets zeros for."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is TensorCopy:
            return self._reduce_copy(value)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._reduce_data(value)
        if issubclass(type(value), torch.Tensor):
            return self._reduce_tensor(value)
        try:
            return self._reduce_object(value)
        except Exception:
            return reducers.Missing, (type(value).__qualname__,)

    def _reduce_object(self, value: Any) -> Any:
        kind, reduced = type(value), frameworks.reduce(value) or reducers.reduce(value)
        if reduced is None:
            if issubclass(kind, type | types.FunctionType):
                return super().reducer_override(value)
            reduced = reducers.reduce_as_usual(value, self)
        self.compiled |= reduced[0] is reducers.compiled
        if issubclass(kind, torch.nn.Module):
            self._buffers.update(map(id, value.buffers(recurse=False)))
            self.modules.append(value)
        return reduced

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the values to pickle for a weight or a buffer, or None if it needs no substitute.

        They are its host copy from before the step, if one was kept. A CPU tensor with no copy is
        as the step left it, so its NaNs become zeros: they may be the step's own work, and must not
        pass for the cause of its failure.
        """
        values = self._weights.values_of(tensor)
        is_state = id(tensor) in self._buffers or isinstance(tensor, torch.nn.Parameter)
        is_left = values is None and tensor.is_cpu and is_state
        if is_left and self._weights.taken_at is not None and tracer.has_nan(tensor):
            self.zeroed += 1
            return tensor.detach().nan_to_num(0, math.inf, -math.inf)
        return values

    def _need(self, values: torch.Tensor | None) -> torch.Tensor | None:
        """Mark a tensor as a weight or a field of a batch, which is copied even if it is large."""
        if values is not None:
            self._needed.add(large_data.extent_of(values))
        return values

    def _reduce_copy(self, copy: TensorCopy) -> Any:
        values = self._need(copy.values())
        self.zeroed += values is None
        if copy.is_cuda:
            return reducers.tensor, (values, copy.shape, copy.dtype, False, False)
        if values is None:
            return large_data.zero_tensor, (copy.shape, copy.dtype)
        return reducers.same, (values,)

    def _reduce_data(self, data: large_data.Data) -> Any:
        is_needed = large_data.extent_of(data) in self._needed
        is_large = data.nbytes > _ALWAYS_COPIED_BYTES
        if is_large and (reduced := self._mapped.reduce(data)):
            return reduced
        size = data.nbytes if isinstance(data, np.ndarray) else data.untyped_storage().nbytes()
        wanted = min(size, data.nbytes)
        fits = self._file.can_add(wanted) if is_needed else wanted <= self._file.room // 4
        if is_large and not fits:
            self.zeroed += 1
            zeros = np.zeros if isinstance(data, np.ndarray) else large_data.zero_tensor
            return zeros, (data.shape, data.dtype)
        if isinstance(data, torch.Tensor) and size - wanted > _ALWAYS_COPIED_BYTES:
            part = data.clone()  # or its whole storage would come along
            return reducers.same, (self._need(part) if is_needed else part,)
        if is_needed and fits:
            self._file.add(wanted)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        values = self._need(self._values_of(tensor))
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not tensor.is_cuda and values is None:
            if not memory.is_leaf(tensor):
                return reducers.same, (tensor.detach(),)
            if is_parameter and is_plain and large_data.is_plain(tensor.data):
                self._need(tensor.data)
            return self._reduce_data(tensor) if large_data.is_plain(tensor) else NotImplemented
        learns = tensor.requires_grad and memory.is_leaf(tensor)
        if not is_plain and not tensor.is_cuda and values is not None:
            return reducers.with_values(tensor, values, learns)
        if not is_plain:
            raise pickle.PicklingError(f"a {type(tensor).__name__} on the GPU cannot be rebuilt")
        self.zeroed += is_parameter and values is None
        if not tensor.is_cuda:
            return reducers.with_attributes((reducers.leaf, (values, is_parameter, learns)), tensor)
        arguments = values, tensor.shape, tensor.dtype, is_parameter, learns
        return reducers.with_attributes((reducers.tensor, arguments), tensor)
