"""Whose state a replay rolls back, and where the walk stops.

Classes and packages are known by name, so that none has to be imported.
"""

from __future__ import annotations

import functools
import struct
import sys
import types
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.state import frameworks

GUARD = stacks.PACKAGES
TRACKERS = (
    *("wandb", "tensorboard", "tensorboardX", "mlflow", "comet_ml", "neptune", "clearml"),
    *("aim", "dvclive"),
)
SERVICES = (
    *TRACKERS,
    *("tqdm", "rich", "IPython", "ipykernel", "jupyter_client", "zmq", "tornado", "debugpy"),
    *("fsspec", "urllib3", "requests", "httpx", "grpc", "sentry_sdk", "matplotlib", "psutil"),
    *("_pytest", "pytest_timeout", "execnet", "xdist"),
)
"""They talk to the world outside, and keep no state of the step's."""
_NUMERICAL = (
    *("triton", "cupy", "cupyx", "cupy_backends", "cuda", "numba", "sympy", "scipy", "pandas"),
    *("PIL", "functorch", "lightning_utilities", "typing_extensions", "packaging"),
)
"""Their globals are caches and registries. Their objects are rolled back like any other."""
_STATELESS_EXTENSIONS = (
    *("torch", "numpy", "cupy", "cupy_backends", "cuda", "triton", "numba", "tokenizers"),
    *("tiktoken", "regex", "_regex", "transformer_engine_torch"),
)
_STATEFUL_BUILTINS = (
    *("_hashlib", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "_sha3", "_blake2"),
    *("zlib", "_bz2", "_lzma", "mmap"),
)

_LOGGERS = (
    "torch.utils.tensorboard.writer.SummaryWriter",
    "torch.utils.tensorboard.writer.FileWriter",
    "tensorboardX.writer.SummaryWriter",
    "wandb.sdk.wandb_run.Run",
    "mlflow.tracking.client.MlflowClient",
    "tqdm.std.tqdm",
    "rich.progress.Progress",
)
_QUEUES = (
    "queue.Queue",
    "_queue.SimpleQueue",
    "multiprocessing.queues.Queue",
    "multiprocessing.queues.SimpleQueue",
)
_LOCKS = ("_thread.lock", "_thread.RLock", "threading.Condition")
_COLLECTIVES = ("torch.distributed.distributed_c10d.Work", "torch._C._distributed_c10d.Work")
_SIGNALS = (
    "threading.Event",
    "threading.Thread",
    "threading.Condition",
    "threading.Semaphore",
    "concurrent.futures._base.Future",
    "multiprocessing.synchronize.Event",
    "multiprocessing.synchronize.SemLock",
    "torch.Event",
)
_OUTSIDE_CLASSES = (
    "torch.fx.graph.Graph",
    "torch.cuda.graphs.CUDAGraph",
    "torch.distributed.device_mesh.DeviceMesh",
    "torch.distributed.tensor._dtensor_spec.DTensorSpec",
)
_OUTSIDE_PACKAGES = (
    *SERVICES,
    *GUARD,
    *("asyncio", "concurrent", "multiprocessing", "threading", "subprocess", "socket", "ssl"),
    *("logging", "pathlib", "enum", "typing", "inspect", "re", "sqlite3", "http", "triton", "h5py"),
    *("torch.profiler", "torch.autograd.profiler", "torch.distributed.distributed_c10d"),
    *torch_private.COMPILER_PACKAGES,
)
_WORD = struct.calcsize("P")


@functools.lru_cache(maxsize=4096)
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def descends_from(kind: type, *names: str) -> bool:
    return not _lineage(kind).isdisjoint(names)


def imported_class(name: str) -> Any:
    """None if nobody has imported its module, so that no such object can exist."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


@functools.lru_cache(maxsize=16384)
def in_packages(module: object, packages: tuple[str, ...]) -> bool:
    name = f"{module}."
    is_inside = name.startswith(tuple(f"{package}." for package in packages))
    return is_inside and not name.startswith("syncguard.demo.")


def is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def is_users_module(module: object) -> bool:
    namespace = namespace_of(module)
    if (file := namespace.get("__file__")) is not None:
        return stacks.is_users(str(file))
    spec = namespace.get("__spec__")
    if spec is not None:  # built in, or a folder with no __init__.py
        return any(stacks.is_users(f"{path}/_") for path in spec.submodule_search_locations or ())
    parent = str(namespace.get("__name__")).partition(".")[0]
    return sys.modules.get(parent, module) is module or is_users_module(sys.modules[parent])


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    if module is not None:
        return is_users_module(module)
    methods = (each for each in vars(kind).values() if isinstance(each, types.FunctionType))
    return any(stacks.is_users(method.__code__.co_filename) for method in methods)


def is_unknown_library(module: object) -> bool:
    """Its globals and class attributes may be the step's state, as the user's own may."""
    if not isinstance(module, str) or is_standard(module):
        return False
    package = module.partition(".")[0]
    is_known = package in stacks.FRAMEWORKS or in_packages(
        package, (*_NUMERICAL, *SERVICES, *GUARD)
    )
    return not is_known and "__file__" in namespace_of(sys.modules.get(module))


def namespace_of(target: object) -> dict[str, Any]:
    if descends_from(type(target), "_thread._local"):
        return vars(target)
    try:
        namespace = object.__getattribute__(target, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return namespace if isinstance(namespace, dict) else {}


def logger_types() -> list[str]:
    return [*frameworks.named("logger_types"), *_LOGGERS]


def is_logger(kind: type) -> bool:
    return descends_from(kind, *logger_types())


def is_queue(kind: type) -> bool:
    return descends_from(kind, *_QUEUES)


def is_lock(kind: type) -> bool:
    return descends_from(kind, *_LOCKS)


def is_collective(kind: type) -> bool:
    """The handle of a collective, a send or a receive."""
    return descends_from(kind, *_COLLECTIVES)


def is_signal(kind: type) -> bool:
    """Something that code can wait on."""
    return descends_from(kind, *_SIGNALS)


def is_framework(kind: type) -> bool:
    return descends_from(kind, *frameworks.named("root_types"))


def is_framework_part(kind: type) -> bool:
    return descends_from(kind, *frameworks.named("part_types"))


def is_outside(kind: type) -> bool:
    """Never saved and never looked into. The fence keeps a replay from changing these."""
    opaque = (*_OUTSIDE_CLASSES, *frameworks.named("opaque_types"))
    return descends_from(kind, *opaque) or in_packages(kind.__module__, _OUTSIDE_PACKAGES)


def hides_state(kind: type) -> bool:
    """Whether its objects keep state in C fields, of a library that is not known to be harmless."""
    base = next(filter(_adds_c_fields, kind.__mro__[::-1]), None)
    if base is None or hasattr(kind, "__members__"):  # an enumeration
        return False
    if base.__module__ == "pybind11_builtins":
        base = kind.__mro__[kind.__mro__.index(base) - 1]
    if is_standard(base.__module__):
        return base.__module__ in _STATEFUL_BUILTINS
    is_function = any("__call__" in vars(each) for each in base.__mro__)
    return not is_function and not in_packages(base.__module__, _STATELESS_EXTENSIONS)


def slots_of(kind: type) -> list[tuple[str, Any]]:
    """The name and the descriptor of each entry of its own and its bases' `__slots__`."""
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _adds_c_fields(kind: type) -> bool:
    words = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + words * _WORD
