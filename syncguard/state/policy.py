"""Holds the isolation policy: one table of rules for how a replay treats each call and object.

A row names a package, a module, a class or a function, and the longest name that matches decides.
Its last part may be a pattern. Nothing has to be imported to be named.

Python code that has no row runs, and its objects and globals are saved. The guard sees each call
that it makes. Native code that has no row is refused, unless it is built against torch or CUDA.
Then it counts as `COMPUTES`.
"""

from __future__ import annotations

import enum
import fnmatch
import functools
from collections import defaultdict
from dataclasses import dataclass

from syncguard.base import stacks, torch_private


class Treatment(enum.Enum):
    """A `Treatment` is one of the four things that a replay can do with a call or an object."""

    PASSES = enum.auto()
    SAVED = enum.auto()
    MUTED = enum.auto()
    REFUSED = enum.auto()


@dataclass(frozen=True)
class Rule:
    """A `Rule` says how a replay treats the code and objects listed under it in `TABLE`."""

    treatment: Treatment
    detail: str
    """For refused code, this describes the effect, worded to follow "the step". Otherwise it is the
    name of the visitor for the rule's objects."""


def saved(visitor: str) -> Rule:
    return Rule(Treatment.SAVED, visitor)


def refused(effect: str) -> Rule:
    return Rule(Treatment.REFUSED, effect)


PURE = Rule(Treatment.PASSES, "object")
"""`PURE` is the rule for code that may run in replays, and whose native objects never change.

Its globals are caches, and are not saved.
"""
COMPUTES = Rule(Treatment.PASSES, "hidden state")
"""`COMPUTES` is like `PURE`, but a native object that is older than the replay is refused."""
OPAQUE = Rule(Treatment.PASSES, "opaque")
"""`OPAQUE` is the rule for code that may run in replays, and whose objects have none of the step's
state, so they are not looked into."""
SERVICE = Rule(Treatment.PASSES, "service")
"""`SERVICE` is the rule for libraries that do outside I/O, such as tqdm. It is like `OPAQUE`, but
their native code is refused."""
COMPILES = Rule(Treatment.PASSES, "compiler")
"""`COMPILES` is the rule for compilers and importers, under which the fence lets every call pass.
They fill caches, on disk too, as they would in a real step."""
QUEUE = Rule(Treatment.PASSES, "queue")
TRACKER = Rule(Treatment.MUTED, "tracker")
"""`TRACKER` is the rule for experiment trackers such as wandb. It is like `SERVICE`, but their
writing functions are muted, or refused where muting fails."""
LOGGER = Rule(Treatment.MUTED, "logger")
REPLACED = Rule(Treatment.MUTED, "replaced")
"""A replay gets a stand-in for a `REPLACED` function, and the original is refused."""

UNKNOWN = refused("uses native code whose effects cannot be undone")
TAKES = refused("takes from a queue, which cannot be rewound")
FILE = refused("uses a file")
THREAD = refused("waits for or signals another thread")
LOGS = refused("writes to a logger")
_PROCESS = refused("starts or talks to another process")
_NETWORK = refused("uses the network")
_PROFILER = refused("starts or stops a profiler")
_SYSTEM = refused("changes a file, a folder or the process")

WRITING = (
    *("add_", "log", "_log", "alert", "save", "update", "set_", "write", "refresh", "watch"),
    *("advance", "reset", "close", "finalize", "finish", "define_metric", "report_", "track"),
    "print",
)
"""These are the prefixes of the names of the writing methods of loggers and progress bars."""
_TRACKING = (*WRITING, "init", "start_run", "end_run", "append", "upload", "__set")
_WANDB_HOOKS = ("log_track_update", "log_tensor_stats")
"""These methods of `wandb.watch`'s hooks are not muted, although their names begin with "log". They
count in a closure, and send through another method that is muted."""
_PROFILING = "start stop step prepare_trace start_trace toggle_collection_dynamic"
_STORE_WRITES = "set add append compare_set delete_key multi_set queue_push"


def _in(owner: str, names: str) -> str:
    return " ".join(f"{owner}.{name}" for name in names.split())


TABLE: dict[Rule, tuple[str, ...]] = {
    PURE: (
        "builtins types _types abc _abc _operator operator _functools functools itertools",
        "collections _collections _heapq _bisect math cmath _statistics _struct binascii _codecs",
        "_string _sre _json _locale _stat errno time datetime _datetime zoneinfo _zoneinfo decimal",
        "_decimal _weakref weakref _contextvars _warnings _ast ast _symtable _opcode _tokenize",
        "marshal sys gc _imp _typing _uuid pwd grp array _random _thread _ctypes ctypes _io io os",
        "unicodedata",
        # These only look, in modules that are refused otherwise.
        "_tracemalloc.get* _tracemalloc.is_tracing resource.get* resource.struct_* _signal.get*",
        "_queue.SimpleQueue.empty _queue.SimpleQueue.qsize _socket.gethostname",
        _in("posix", "get* _get* *stat *statvfs *path* is* listdir scandir access readlink"),
        _in("posix", "urandom cpu_count uname times sysconf confstr strerror device_encoding"),
        _in("posix", "listxattr sched_get* W[A-Z]* DirEntry ScandirIterator *_result"),
        "asyncio.coroutines asyncio.tasks.current_task _asyncio.current_task _asyncio.*get_run*",
        # These are installed libraries.
        "torch functorch numpy ml_dtypes optree sympy packaging typing_extensions markupsafe",
        "lightning_utilities pydantic_core tokenizers tiktoken regex _regex pandas wrapt",
        "cupy cupyx cupy_backends cuda nvidia nvtx cudnn cutlass tvm_ffi bitsandbytes",
        "transformer_engine_torch libnvidia-ml libnvToolsExt libnvrtc",
        _in("rich", "table text tree panel columns layout"),
    ),
    COMPUTES: (
        "scipy sklearn PIL safetensors xxhash yaml google._upb _pickle _csv pyexpat",
        "xml _elementtree _hashlib _hmac _md5 _sha1 _sha2 _sha256 _sha512 _sha3 _blake2 zlib _bz2",
        "_lzma _zstd zstandard _multibytecodec decimal.Context tokenizers.decoders.DecodeStream",
        "pandas._libs.parsers pyarrow.lib.*Builder pyarrow.lib.ResizableBuffer",
    ),
    OPAQUE: (
        *stacks.PACKAGES,
        *torch_private.COMPILER_PACKAGES,
        "concurrent multiprocessing threading socket ssl logging pathlib enum typing inspect re",
        "torch.profiler torch.autograd.profiler torch.distributed.distributed_c10d psutil",
        "torch.fx.graph.Graph torch.cuda.graphs.CUDAGraph torch.distributed.device_mesh.DeviceMesh",
        torch_private.TENSOR_SPEC_CLASS,
        "matplotlib.pyplot.get_cmap",
        # Arrow's tables cannot be changed.
        _in("pyarrow", "lib compute _compute types pandas_compat util"),
    ),
    SERVICE: (
        "tqdm rich IPython ipykernel jupyter_client tornado debugpy sentry_sdk matplotlib",
        "_pytest pytest_timeout execnet xdist",
    ),
    COMPILES: (
        *torch_private.COMPILING_MODULES,
        "importlib _frozen_importlib _frozen_importlib_external linecache triton numba.cuda",
        "cupy.cuda.compiler torch.utils.cpp_extension",
    ),
    saved("tensor"): ("torch.Tensor",),
    saved("module"): ("torch.nn.modules.module.Module",),
    saved("storage"): (torch_private.STORAGE_CLASS,),
    saved("stream"): ("torch.Stream",),
    saved("array"): ("numpy.ndarray",),
    saved("foreign array"): ("cupy.ndarray",),
    saved("generator"): (
        torch_private.GENERATOR_CLASS,
        "random.Random numpy.random.mtrand.RandomState",
        "numpy.random.bit_generator.BitGenerator numpy.random.bit_generator.SeedSequence",
        "numpy.random._generator.Generator",
    ),
    saved("dict"): ("builtins.dict",),
    saved("collection"): ("builtins.list builtins.set collections.deque",),
    saved("frozen"): ("builtins.tuple builtins.frozenset",),
    saved("buffer"): ("builtins.bytearray array.array",),
    saved("c data"): ("_ctypes._CData",),
    saved("class"): ("builtins.type",),
    saved("python module"): ("builtins.module",),
    saved("function"): ("builtins.function",),
    saved("cell"): ("builtins.cell",),
    saved("cache"): ("functools._lru_cache_wrapper",),
    saved("context variable"): ("_contextvars.ContextVar",),
    saved("file"): ("_io._IOBase",),
    saved("loader"): ("torch.utils.data.dataloader.DataLoader",),
    saved("engine state"): ("ignite.engine.events.State",),
    saved("tokenizer"): ("tokenizers.Tokenizer",),
    saved("script object"): ("torch.ScriptObject",),
    saved("fields"): (
        _in("pandas._libs.internals", "*Block BlockManager"),
        "pandas._libs.arrays.NDArrayBacked",
    ),
    saved("weak"): ("weakref.ReferenceType weakref.*ProxyType builtins.weak*",),
    saved("referents"): (
        _in("builtins", "method method-wrapper staticmethod classmethod property memoryview"),
        _in("builtins", "managedbuffer mappingproxy dict_values dict_items odict_values"),
        "builtins.odict_items functools.partial operator.methodcaller _csv.writer _pickle.Pickler",
        "wrapt.*Proxy wrapt._wrappers.*Proxy",
    ),
    QUEUE: (
        "queue.Queue _queue.SimpleQueue multiprocessing.queues.Queue",
        "multiprocessing.queues.SimpleQueue",
    ),
    Rule(Treatment.PASSES, "lock"): ("_thread.lock _thread.RLock threading.Condition",),
    Rule(Treatment.PASSES, "collective"): (torch_private.WORK_CLASSES,),
    Rule(Treatment.PASSES, "signal"): (
        "threading.Event threading.Thread threading.Semaphore concurrent.futures._base.Future",
        "multiprocessing.synchronize.Event multiprocessing.synchronize.SemLock torch.Event",
    ),
    TRACKER: ("wandb tensorboard tensorboardX mlflow comet_ml neptune clearml aim dvclive",),
    LOGGER: (
        _in("torch.utils.tensorboard.writer", "SummaryWriter FileWriter"),
        "tensorboardX.writer.SummaryWriter wandb.sdk.wandb_run.Run tqdm.std.tqdm",
        "mlflow.tracking.client.MlflowClient rich.progress.Progress rich.console.Console",
    ),
    REPLACED: ("io.open _io.open posix.mkdir",),
    UNKNOWN: ("numba cupy.random",),  # these keep random generators in native globals
    refused("starts a thread"): ("threading.Thread.start _thread.start_* rich.live.Live.start",),
    THREAD: (
        _in("threading", "Thread.join Condition.wait Condition.notify Event.set Event.clear"),
        _in("threading", "Semaphore.acquire Semaphore.release BoundedSemaphore.release"),
        _in("threading.Barrier", "wait reset abort"),
        "queue.Queue.put queue.Queue.task_done _queue.SimpleQueue.put* _thread.interrupt_main",
        "concurrent.futures.thread.ThreadPoolExecutor.submit",
        _in("concurrent.futures._base.Future", "set_result set_exception cancel add_done_callback"),
    ),
    TAKES: ("queue.Queue.get multiprocessing.queues.Queue.get _queue.SimpleQueue.get*",),
    _PROCESS: (
        "subprocess _posixsubprocess _multiprocessing _posixshmem concurrent.futures.process ray",
        _in("multiprocessing", "connection managers pool queues shared_memory sharedctypes"),
        "multiprocessing.synchronize multiprocessing.queues.*Queue.* torch.distributed.rpc",
        "multiprocessing.synchronize.Event.* multiprocessing.synchronize.SemLock.*",
        _in("multiprocessing.process.BaseProcess", "start join terminate kill"),
    ),
    _NETWORK: ("_socket _ssl select http smtplib urllib3 requests httpx grpc zmq",),
    refused("runs an asyncio event loop"): ("asyncio _asyncio",),
    refused("uses a database"): ("sqlite3 _sqlite3 dbm _dbm _gdbm shelve sqlalchemy redis",),
    FILE: (
        "_io.FileIO.__init__ mmap h5py zarr fsspec filelock scipy.io torch.distributed.checkpoint",
        _in("pyarrow.lib", "*File* *Stream *Writer *Reader *memory_map *put_stream write_*"),
        torch_private.WRITING_TO_A_PATH,
        "torch.from_file safetensors.*.serialize_file",
        "torchvision.io.image.write_file tokenizers.Tokenizer.save",
    ),
    _SYSTEM: ("posix fcntl _signal resource atexit sys.settrace sys.addaudithook",),
    refused("changes a tokenizer"): (_in("tokenizers.Tokenizer", "add_* train*"),),
    refused("resizes a NumPy array in place"): ("numpy.ndarray.resize",),
    refused("reads from the console"): ("builtins.input",),
    refused("exports what a console has recorded"): ("rich.console.Console.export_*",),
    refused("enters the debugger"): ("bdb.Bdb.set_trace",),
    refused("draws a figure"): (
        _in("matplotlib", "pyplot figure axes axis artist lines image text collections patches"),
        _in("matplotlib", "legend colorbar colorizer contour quiver spines animation widgets"),
    ),
    refused("shows something in a notebook"): ("IPython.core.display_functions ipywidgets",),
    refused("sets up logging"): (
        _in("logging", "Logger.addHandler Logger.removeHandler Logger.setLevel Handler.__init__"),
    ),
    _PROFILER: (
        _in("torch.profiler.profiler.*rofile", _PROFILING),
        "torch.cuda.profiler.start torch.cuda.profiler.stop cProfile _lsprof sys.setprofile",
        torch_private.PREPARES_A_PROFILE,
    ),
    refused("makes or ends a process group"): (
        _in("torch.distributed.distributed_c10d", "init_process_group destroy_process_group"),
        _in("torch.distributed.distributed_c10d", "new_group split_group"),
    ),
    refused("writes to the process group's store"): tuple(
        _in(module, _STORE_WRITES) for module in torch_private.STORE_MODULES
    ),
}


def names_of(rule: Rule) -> list[str]:
    return " ".join(TABLE[rule]).split()


@functools.cache
def _rows_by_package_and_depth() -> dict[tuple[str, int], list[tuple[str, Rule]]]:
    rows = [(name, rule) for rule in TABLE for name in names_of(rule)]
    found = defaultdict(list)
    for name, rule in sorted(rows, key=lambda row: "*" in row[0]):
        found[name.partition(".")[0], name.count(".")].append((name, rule))
    return found


def own_rule(name: str) -> Rule | None:
    """Return the rule of the row that matches a whole dotted name, not just its start, or None."""
    candidates = _rows_by_package_and_depth().get((name.partition(".")[0], name.count(".")), ())
    return next((rule for pattern, rule in candidates if fnmatch.fnmatchcase(name, pattern)), None)


@functools.lru_cache(maxsize=16384)
def rule_for(name: str) -> Rule | None:
    """Return the rule of the longest row that matches a dotted name or its start."""
    if not name or name.startswith("syncguard.demo."):
        return None
    return own_rule(name) or rule_for(name.rpartition(".")[0])


def rule_for_function(module: str, qualified_name: str) -> Rule:
    """Return the rule for a call of a library's function that is written in Python."""
    rule, name = rule_for(f"{module}.{qualified_name}") or PURE, qualified_name.rpartition(".")[2]
    if rule_for(module) is TRACKER and name.startswith(_TRACKING) and name not in _WANDB_HOOKS:
        return LOGS
    return rule


def is_service(module: object) -> bool:
    """Return whether a module's package does outside I/O, and so keeps none of the step's state."""
    return rule_for(str(module).partition(".")[0]) in (SERVICE, TRACKER, _NETWORK, FILE)
