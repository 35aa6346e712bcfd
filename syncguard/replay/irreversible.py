"""Which calls change something that no rollback can reach. `fence.py` stops a replay before them.

Each function here returns what the call does, to follow "the step", or "" if it is harmless.
"""

from __future__ import annotations

import concurrent.futures
import logging
import multiprocessing.process
import multiprocessing.queues
import queue
import re
import threading
from types import CodeType
from typing import Any

import numpy as np

from syncguard.base import torch_private
from syncguard.state import stop_types

TAKES = "takes from a queue, which cannot be rewound"
USES_A_FILE = "uses a file"
_THREAD = "waits for or signals another thread"
_PROCESS = "starts or talks to another process"
_NETWORK = "uses the network"
_DATABASE = "uses a database"
_SYSTEM = "changes a file, a folder or the process"
_LOGS = "writes to a logger"


def _each(effect: str, owner: object, names: str) -> dict[CodeType, str]:
    return {getattr(owner, name).__code__: effect for name in names.split()}


_FUNCTIONS: dict[CodeType, str] = {
    **_each("starts a thread", threading.Thread, "start"),
    **_each(_THREAD, threading.Thread, "join"),
    **_each(_THREAD, threading.Condition, "wait notify"),
    **_each(_THREAD, threading.Event, "set clear"),
    **_each(_THREAD, threading.Semaphore, "acquire release"),
    **_each(_THREAD, threading.BoundedSemaphore, "release"),
    **_each(_THREAD, threading.Barrier, "wait reset abort"),
    **_each(_THREAD, queue.Queue, "put task_done"),
    **_each(_THREAD, concurrent.futures.ThreadPoolExecutor, "submit"),
    **_each(_THREAD, concurrent.futures.Future, "set_result set_exception cancel"),
    **_each(_THREAD, concurrent.futures.Future, "add_done_callback"),
    **_each(TAKES, queue.Queue, "get"),
    **_each(TAKES, multiprocessing.queues.Queue, "get"),
    **_each("sets up logging", logging.Logger, "addHandler removeHandler setLevel"),
    **_each("sets up logging", logging.Handler, "__init__"),
}
_PACKAGES = {
    _PROCESS: (
        *("subprocess", "concurrent.futures.process", "ray", "torch.distributed.rpc"),
        *(f"multiprocessing.{name}" for name in ("connection", "managers", "pool", "queues")),
        *(f"multiprocessing.{name}" for name in ("shared_memory", "sharedctypes", "synchronize")),
    ),
    _NETWORK: ("asyncio", "http", "smtplib", "urllib3", "requests", "httpx", "grpc", "zmq"),
    _DATABASE: ("dbm", "shelve", "sqlalchemy", "psycopg", "psycopg2", "duckdb", "lmdb", "redis"),
    USES_A_FILE: (
        *("h5py", "tables", "netCDF4", "zarr", "soundfile", "av", "fsspec", "filelock"),
        *("pyarrow.parquet", "pyarrow.feather", "pyarrow.ipc", "torch.distributed.checkpoint"),
    ),
    "draws a figure": ("matplotlib.pyplot", "matplotlib.figure", "matplotlib.axes"),
    "shows something in a notebook": ("IPython.core.display_functions", "ipywidgets"),
}
_PROFILING = ("start", "stop", "step", "prepare_trace", "start_trace", "toggle_collection_dynamic")
_NAMED = {
    "torch.profiler.profiler": ("starts or stops a profiler", _PROFILING),
    "torch.cuda.profiler": ("starts or stops a profiler", _PROFILING),
    "torch.autograd.profiler": ("starts or stops a profiler", ("_prepare_trace",)),
    "cProfile": ("starts or stops a profiler", ("__enter__", "runcall", "runctx")),
    "bdb": ("enters the debugger", ("set_trace",)),
    "multiprocessing.process": (_PROCESS, ("start", "join", "terminate", "kill")),
    "torch.distributed.distributed_c10d": (
        "makes or ends a process group",
        ("init_process_group", "new_group", "split_group", "destroy_process_group"),
    ),
}
WRITING = (
    *("add_", "log", "_log", "alert", "save", "update", "set_", "write", "refresh", "watch"),
    *("advance", "reset", "close", "finalize", "finish", "define_metric", "report_", "track"),
)
"""How the methods of loggers and progress bars that write begin."""
_WRITING_TYPES = frozenset(("FileIO", "OSFile", "VideoWriter", "open_output_stream"))
"""These make a file in C, in a call that a profile function does not see."""
_TRACKING = (*WRITING, "init", "start_run", "end_run", "append", "upload", "__set")
_WATCHING = ("log_track_update", "log_tensor_stats")
"""The hooks of `wandb.watch` count in a closure, and send through a method that is held back."""
_TRUSTED = (
    *("importlib", "_frozen_importlib", "linecache", "triton", "numba", "cupy.cuda.compiler"),
    *("torch.utils.cpp_extension", *torch_private.COMPILING_MODULES),
)


def is_trusted(module: object) -> bool:
    """Imports and compilers fill caches, on disk too, and the real step would do the same."""
    return stop_types.in_packages(module, _TRUSTED)


def of_function(code: CodeType, module: object) -> str:
    """Of a function written in Python."""
    if stop_types.is_standard(module) and code in _FUNCTIONS:
        return _FUNCTIONS[code]
    effect, names = _NAMED.get(str(module), ("", ()))
    if code.co_name in names:
        return effect
    if stop_types.in_packages(module, stop_types.TRACKERS):
        return _LOGS if code.co_name.startswith(_TRACKING) and code.co_name not in _WATCHING else ""
    if torch_private.SAVING_TO_PATH in code.co_names and "name" in code.co_varnames:
        return USES_A_FILE
    names_a_writer = not _WRITING_TYPES.isdisjoint(code.co_names)
    if (
        names_a_writer
        and "is_replaying" not in code.co_names
        and not stop_types.in_packages(module, (*stop_types.GUARD, *_COMPUTING))
    ):
        return USES_A_FILE
    found = (effect for effect, each in _PACKAGES.items() if stop_types.in_packages(module, each))
    return next(found, "")


_ONLY_LOOKS = re.compile(
    r"_?get|[lf]?stat|_?path|is|sched_get|W[A-Z]"
    r"|(fspath|listdir|scandir|access|readlink|urandom|cpu_count|uname|times|sysconf|confstr"
    r"|strerror|device_encoding|listxattr|fileno|tell|flush|readable|writable|seekable)$"
)
_NATIVE_MODULES = {
    **dict.fromkeys(("posix", "nt", "fcntl", "_signal", "resource", "atexit"), _SYSTEM),
    **dict.fromkeys(("_posixsubprocess", "_multiprocessing", "_posixshmem"), _PROCESS),
    **dict.fromkeys(("_socket", "socket", "_ssl", "ssl", "select"), _NETWORK),
    **dict.fromkeys(("_sqlite3", "sqlite3", "_dbm", "_gdbm", "psycopg2", "duckdb"), _DATABASE),
    **dict.fromkeys(("_duckdb", "lmdb"), _DATABASE),
    "_queue": _THREAD,
}
_NATIVE_FUNCTIONS = {
    ("_thread", "start_new_thread"): "starts a thread",
    ("builtins", "input"): "reads from the console",
    ("sys", "setprofile"): "starts or stops a profiler",
    **{(module, "open"): USES_A_FILE for module in ("io", "_io")},
}
_STORE_WRITES = ("set", "add", "append", "compare_set", "delete_key", "multi_set", "queue_push")
_WRITES_OUTSIDE = re.compile(r"(im)?write|save($|_)|\w*(to|serialize)_file|send($|_)|commit")
_COMPUTING = ("torch", "numpy")


def of_builtin(owner: type | None, module: object, name: str) -> str:
    """Of a function written in C. `owner` is the type of the object that it is a method of."""
    module = str(module if owner is None else _defining_class(owner, name).__module__)
    package = module.partition(".")[0]
    if (module, name) in _NATIVE_FUNCTIONS:
        return _NATIVE_FUNCTIONS[module, name]
    if package in _NATIVE_MODULES:
        is_folder_entry = owner is not None and package in ("posix", "nt")
        harmless = is_folder_entry or _ONLY_LOOKS.match(name) or name in ("empty", "qsize")
        return "" if harmless else _NATIVE_MODULES[package]
    if module in torch_private.STORE_MODULES and name in _STORE_WRITES:
        return "writes to the process group's store"
    if owner is not None and issubclass(owner, np.ndarray) and name == "resize":
        return "resizes a NumPy array in place"
    if stop_types.in_packages(module, _COMPUTING):
        return USES_A_FILE if name in ("save", "from_file") else ""
    return USES_A_FILE if _WRITES_OUTSIDE.match(name) and not stop_types.is_standard(module) else ""


def only_looks(name: str) -> bool:
    return bool(_ONLY_LOOKS.match(name))


def _defining_class(owner: type, name: str) -> Any:
    """The one written in C, where a subclass has a method of the same name."""
    return next((base for base in owner.__mro__[::-1] if name in vars(base)), owner)
