"""A failed step, pickled without reading the GPU, for another process to run.

A capsule is one line of JSON that says what can read it, then a pickle. It holds code, so it is
for its owner's own use, with the same Python and torch.
"""

from __future__ import annotations

import importlib
import io
import json
import linecache
import marshal
import pickle
import platform
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from syncguard.base import stacks
from syncguard.detectors.crashes.batch_backup import OnDevice
from syncguard.detectors.crashes.retry import frameworks, reducers
from syncguard.detectors.crashes.saved_batch import private_file
from syncguard.detectors.crashes.weight_backup import WeightBackup
from syncguard.state import memory

FORMAT = 1
FILE = "capsule.pkl"
_LONGEST_HEADER = 1 << 20
# Names that stored capsules hold, and where those things are.
_MOVED = {
    "syncguard.crashes.capsule": "syncguard.detectors.crashes.retry.capsule",
    "syncguard.crashes.stand_ins": "syncguard.detectors.crashes.retry.reducers",
    "syncguard.replaying": "syncguard.base.process",
    "syncguard.steps": "syncguard.runtime.adapter",
    "syncguard.torch_private": "syncguard.base.torch_private",
    "lightning_syncguard.recipe": "lightning_syncguard.retry_step",
    "ignite_syncguard.runner": "ignite_syncguard.adapter",
}
_RENAMED = {"Recipe": "StandaloneStep", "Runner": "LoopAdapter"}


class CapsuleError(ValueError):
    """The capsule is missing, damaged, or was made by other versions."""


@dataclass
class Contents:
    run: Callable[[Any], Any]
    batch: Any
    generators: tuple[Any, ...] = ()
    attributes: list[tuple[object, dict[str, Any]]] = field(default_factory=list)
    trains: bool = True
    autocast: torch.dtype | None = None
    traces: tuple[tuple[Contents, tuple[str, ...]], ...] = ()
    """The steps to look for a NaN in, each with the phases in which one counts."""


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__)}


def write(
    folder: Path, contents: Contents, weights: WeightBackup, layers: Mapping[int, str] | None = None
) -> Path:
    """`layers` names modules by id."""
    body = io.BytesIO()
    pickler = _Pickler(body, weights)
    with ExitStack() as stack:
        for module in _running_modules():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler.dump(contents)
        pickler.dump([(each, (layers or {}).get(id(each), "")) for each in pickler.modules])
    header = {
        "format": FORMAT,
        **_versions(),
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "compiled": pickler.compiled,
        "zeroed": pickler.zeroed,
        "modules": True,
    }
    with private_file(folder / FILE) as file:
        file.write(json.dumps(header).encode() + b"\n")
        pickle.dump(_cell_sources(), file)
        file.write(body.getbuffer())
    return folder / FILE


def read_header(path: Path) -> dict[str, Any]:
    """Loads no pickle."""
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
    missing = f", and zeros for {zeroed} tensors that were too large to keep" if zeroed else ""
    return f"The retry had the weights of step {taken_at}{missing}."


def load(path: Path, device: torch.device) -> tuple[Contents, dict[torch.nn.Module, str]]:
    """Also gives the step's modules, with their names. Version 0.1.0 stored none."""
    header = read_header(path)
    for entry in reversed(header["path"]):
        if entry not in sys.path:  # another installation's adapters must not hide this one's
            has_adapters = Path(entry, "lightning_syncguard").is_dir()
            sys.path.insert(len(sys.path) if has_adapters else 0, entry)
    reducers.device = device
    with path.open("rb") as file:
        file.readline()
        linecache.cache.update(pickle.load(file))
        unpickler = Unpickler(file)
        return unpickler.load(), dict(unpickler.load()) if header.get("modules") else {}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _MOVED:
            return super().find_class(_MOVED[module], _RENAMED.get(name, name))
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        return super().find_class(module, name)


def _import(name: str) -> types.ModuleType:
    """cloudpickle takes any `.device` beside a use of `syncguard` for a submodule to import."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("syncguard."):
            raise
        return sys.modules["syncguard"]


def _running_modules() -> list[types.ModuleType]:
    """Importing a module that is still running its top level would run the job again."""
    names, frame = set(), sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "<module>" and stacks.is_users(frame.f_code.co_filename):
            names.add(frame.f_globals.get("__name__"))
    names = (names | {"__mp_main__"}) - {"__main__"}
    modules = {sys.modules[name] for name in names if name in sys.modules}
    return [module for module in modules if module.__name__ != "__main__"]


def _cell_sources() -> dict[str, Any]:
    """A notebook's cells are in the line cache and nowhere else."""
    entries = list(linecache.cache.items())
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], weights: WeightBackup) -> None:
        super().__init__(file)
        self._weights = weights
        self.compiled = False
        self.modules: list[torch.nn.Module] = []
        self.zeroed = 0
        """Parameters and fields of the batch of which there was no copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is OnDevice:
            self.zeroed += value.buffer is None
            values = None if value.buffer is None else value.values()
            return reducers.tensor, (values, value.shape, value.dtype, False, False)
        if issubclass(type(value), torch.Tensor):
            return self._reduce_tensor(value)
        if issubclass(type(value), torch.nn.Module):
            self.modules.append(value)
        if (reduced := frameworks.reduce(value) or reducers.reduce(value)) is not None:
            self.compiled |= reduced[0] is reducers.compiled
            return reduced
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        values = self._weights.values_of(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not tensor.is_cuda and not (is_plain and values is not None):
            if memory.is_leaf(tensor):
                return NotImplemented
            return reducers.same, (tensor.detach(),)
        if not is_plain:
            raise pickle.PicklingError(f"a {type(tensor).__name__} on the GPU cannot be rebuilt")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        self.zeroed += is_parameter and values is None
        learns = tensor.requires_grad and memory.is_leaf(tensor)
        if not tensor.is_cuda:
            return reducers.leaf, (values, is_parameter, learns)
        return reducers.tensor, (values, tensor.shape, tensor.dtype, is_parameter, learns)
