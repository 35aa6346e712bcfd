"""Every use of torch's private API. `tests/base/test_private_api.py` fails when one moves."""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from syncguard.base.patching import patched

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame

# What older releases lack. `scripts/test-oldest` runs the other ways.
HAS_GET_KERNEL = hasattr(torch.library, "get_kernel")
_MODES_SPARE_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")
_SKIPS_CALLEES = hasattr(_FRAMES, "_FrameAction")
_SETS_SEVERAL_VERSIONS = torch.__version__ >= "2.7"
_SKIPS_TRACES = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
AcceleratorError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)
CALLER_DEPTH = 1 if _SKIPS_CALLEES else 2
"""For `sys._getframe`, in a function that is `never_compiled`."""

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
MODULE_CALL = torch.nn.Module._call_impl.__code__
LOADER_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
LOADER_ASKS: tuple[Any, str] = (torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index")
"""The method by which a loader's iterator takes a batch's indices from its sampler."""
ENTERS_BACKWARD = "_engine_run_backward"
BACKWARD_CALLS = (ENTERS_BACKWARD, "_make_grads")
DISPATCH_FILES = ("torch/_ops.py", "torch/_compile.py", "torch/_dynamo/eval_frame.py")
JOIN_FILE = "torch/distributed/algorithms/join.py"
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
PRINTING_FILE = "torch/_tensor_str.py"
DEVICE_SYNCS = ((torch._C, "_cuda_synchronize"), (torch._C, "_accelerator_synchronizeDevice"))
PROFILER_STARTS = (torch.autograd.profiler, "_prepare_profiler")
PROFILER_ENDS = (torch.autograd.profiler, "_disable_profiler")
PROFILE_MOVES_ON: tuple[Any, str] = (torch.profiler.profile, "_transit_action")
"""Takes a profile from one phase of its schedule to the next."""
SAVE_WRITERS = ((torch.serialization, "_save"), (torch.serialization, "_legacy_save"))
"""`torch.save` calls one of these, with the object first."""
MEMORY_HISTORY_SWITCHES = ("_record_memory_history_impl", "_record_memory_history_legacy")
"""In `torch.cuda.memory`. Every way to turn the history on or off calls one of them."""
COMPILING_MODULES = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch._inductor.codecache",
    "torch._inductor.cudagraph_trees",
    "torch._inductor.runtime",
    "torch._functorch._aot_autograd.autograd_cache",
)
COMPILED_CALL_MODULE = "torch._dynamo.eval_frame"
BACKGROUND_MODULES = ("torch.utils.data._utils.pin_memory", "torch._inductor")
STORE_MODULES = ("torch._C._distributed_c10d", dist.Store.__module__)
WRITING_CLASSES = (dist.Store, _C.ScriptModule, _C.ScriptFunction)
GENERATED_MODULES = "torch._inductor.runtime.compile_tasks"
"""The code that inductor generates is loaded as modules of this one."""
STORAGE_CLASS = "torch._C.StorageBase"
WRITING_TO_A_PATH = "torch.serialization._open_zipfile_writer_file.__init__ torch._C.save"
"""These are behind `torch.save` and `torch.jit.save`."""
COMPILER_PACKAGES = (
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "torch._subclasses",
    "torch._guards",
    "torch._ops",
    "torch._library",
    "torch._higher_order_ops",
)


def never_compiled(function: _F) -> _F:
    """Keep torch.compile out of a function that C code calls in the middle of a compiled one."""
    if _SKIPS_CALLEES:
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
        return function

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _FRAMES.set_eval_frame(compiler)

    _FRAMES.skip_code(plain.__code__)  # type: ignore[attr-defined]
    return plain  # type: ignore[return-value]


class OperatorMode(TorchDispatchMode):
    """Sees each operator under one name, in inference mode too, and leaves compiled code alone."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        """Before torch 2.9, one call under a mode leaves a compiled function eager for good."""
        if not _MODES_SPARE_COMPILED_CODE:
            stance, entered = ExitStack(), vars(self).setdefault("_stances", [])
            if not entered and "torch._dynamo" in sys.modules:
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            entered.append(stance)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if not _MODES_SPARE_COMPILED_CODE:
            vars(self)["_stances"].pop().close()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if _is_composite(func):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.run(func, args, kwargs)


_composite: dict[Any, bool] = {}


def _is_composite(operator: Any) -> bool:
    if operator not in _composite:
        name, has = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
        _composite[operator] = (
            operator.namespace == "aten"
            and torch._C._dispatch_has_kernel(name)
            and has(name, "CompositeImplicitAutograd")
            and not any(has(name, key) for key in ("CUDA", "CPU", "CompositeExplicitAutograd"))
        )
    return _composite[operator]


no_modes = _disable_current_modes


def batches_asked_for(iterator: Any) -> int:
    """By a loader's iterator, in this pass. With workers it asks ahead."""
    return int(getattr(iterator, "_send_idx", iterator._num_yielded))


class LoaderBatch(NamedTuple):
    position: int
    dataset: object
    collate: object
    is_iterable: bool
    is_batched: bool
    is_in_order: bool


def latest_batch(iterator: Any) -> LoaderBatch:
    is_iterable = iterator._dataset_kind == torch.utils.data.dataloader._DatasetKind.Iterable
    count = iterator._num_yielded
    return LoaderBatch(
        (count if is_iterable else getattr(iterator, "_rcvd_idx", count)) - 1,
        iterator._dataset,
        iterator._collate_fn,
        is_iterable,
        iterator._auto_collation,
        getattr(iterator, "_in_order", True),
    )


def largest_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each one's largest magnitude, or NaN."""
    return list(torch._foreach_norm(tensors, float("inf")))


def leaves_of(value: Any) -> list[Any]:
    """What its tuples, lists and dicts hold."""
    return tree_leaves(value)


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of nested tuples, lists and dicts where `change` has replaced each tensor."""
    return tree_map_only(torch.Tensor, change, value)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that an operator's schema says it writes to."""
    if not operator._schema.is_mutable:
        return []
    written = [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]
    return tensors_in(written)


@contextmanager
def deterministic_without_fill() -> Iterator[None]:
    """Unlike the public switch, this neither imports inductor nor changes its settings."""
    was_on, warns = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    fills = _C._get_deterministic_fill_uninitialized_memory()
    try:
        _C._set_deterministic_fill_uninitialized_memory(False)
        _C._set_deterministic_algorithms(True, warn_only=False)
        yield
    finally:
        _C._set_deterministic_algorithms(was_on, warn_only=warns)
        _C._set_deterministic_fill_uninitialized_memory(fills)


_CHECKPOINT: Any = torch.utils.checkpoint
RECOMPUTING_CODE = (
    _CHECKPOINT.CheckpointFunction.backward.__code__,
    _CHECKPOINT._recomputation_hook.__init__.__code__,
)
"""One of these runs whenever `checkpoint` recomputes, in its reentrant or its other form."""


@contextmanager
def checkpoints_watched(
    new_region: Callable[[], Callable[[], AbstractContextManager[None]]],
    keep: Callable[[torch.Tensor], None],
) -> Iterator[None]:
    """Watch both passes of each call of `checkpoint`.

    Args:
        new_region: It is called once for each call, and returns what to enter around each pass.
        keep: It gets each tensor that a pass saves for backward. The reentrant form saves none in
            its first pass, so there it gets the outputs.
    """
    apply = _CHECKPOINT.CheckpointFunction.apply
    generator = _CHECKPOINT._checkpoint_without_reentrant_generator
    hooks = torch.autograd.graph.saved_tensors_hooks.__init__

    def reentrant(function: Any, *rest: Any) -> Any:
        passing = new_region()

        def watched(*args: Any) -> Any:
            with passing():
                for each in tensors_in(outputs := function(*args)):
                    keep(each)
            return outputs

        return apply(watched, *rest)

    def non_reentrant(function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        passing = new_region()

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with passing():
                return function(*args, **kwargs)

        with closing(generator(recompute, *args, **kwargs)) as phases:
            next(phases)
            with passing():
                yield
            next(phases, None)

    def keeping(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        def pack(tensor: torch.Tensor) -> Any:
            keep(tensor)
            return pack_hook(tensor)

        is_checkpoints = type(self).__module__ == _CHECKPOINT.__name__
        hooks(self, never_compiled(pack) if is_checkpoints else pack_hook, unpack_hook)

    with (
        patched(_CHECKPOINT.CheckpointFunction, "apply", staticmethod(reentrant)),
        patched(_CHECKPOINT, "_checkpoint_without_reentrant_generator", non_reentrant),
        patched(torch.autograd.graph.saved_tensors_hooks, "__init__", keeping),
    ):
        yield


def python_kernel(operator: Any, device: torch.device) -> Callable[..., Any] | None:
    """Return the function behind an operator, if `torch.library.custom_op` made that."""
    definition = torch._library.custom_ops.OPDEFS.get(operator._schema.name)
    if definition is None or definition._disabled_kernel:
        return None
    return definition._backend_fns.get(device.type) or definition._backend_fns.get(None)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, number: int) -> None:
    arguments = ((tensor,), (number,)) if _SETS_SEVERAL_VERSIONS else (tensor, number)
    _C._autograd._unsafe_set_version_counter(*arguments)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a sparse tensor of any layout, without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_all(tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(list(tensors))


def add_all(tensors: list[torch.Tensor], others: list[torch.Tensor] | list[float]) -> None:
    torch._foreach_add_(tensors, others)


def fused_adam(*tensors: torch.Tensor) -> None:
    """Takes a parameter, its gradient, its two averages and its step."""
    parameter, gradient, average, square, step = ([each] for each in tensors)
    numbers: dict[str, Any] = {
        "lr": 0.1,
        "beta1": 0.9,
        "beta2": 0.9,
        "weight_decay": 0.0,
        "eps": 0.1,
    }
    torch._fused_adam_(
        parameter, gradient, average, square, [], step, amsgrad=False, maximize=False, **numbers
    )


def spin(cycles: int) -> None:
    """Keep the current stream busy."""
    torch.cuda._sleep(cycles)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def register_at_backend_select(operator: str, kernel: Any) -> Callable[[], None]:
    """Returns what removes it. A kernel that was there before stays alive underneath."""
    namespace, _, name = operator.partition("::")
    library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    library.impl(name, "BackendSelect", kernel, True)
    return library.reset  # type: ignore[no-any-return]


def redispatch(operator: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return _overload(operator).redispatch(keys, *args, **kwargs)


def below_backend_select(keys: Any) -> tuple[Any, str]:
    """The keys that are left, and the name of the first."""
    keys = keys.remove(_C.DispatchKey.BackendSelect)
    return keys, keys.highestPriorityTypeId().name


@functools.cache
def _overload(operator: str) -> Any:
    namespace, _, rest = operator.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def uncompiled(function: object) -> Any:
    """What torch.compile was given, or None if this did not come from it."""
    return getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable")


def global_hooks() -> list[object]:
    """The hooks that apply to every module or every optimizer."""
    from torch.nn.modules import module
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return [
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_backward_pre_hooks,
        module._global_backward_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    ]


def buckets_are_final(ddp: Any) -> bool:
    """Whether DDP is past the one rebuild of its buckets, which changes the order of sums."""
    never_rebuilds = ddp.find_unused_parameters and not ddp.static_graph
    return bool(ddp._has_rebuilt_buckets or never_rebuilds)


def has_run_forward(ddp: Any) -> bool:
    return bool(ddp._lazy_init_ran or ddp._has_rebuilt_buckets)


@contextmanager
def reducers_paused(wrappers: Sequence[Any], refusal: BaseException) -> Iterator[None]:
    """Keep these DDP wrappers from rebuilding their buckets, and raise if one is to reduce."""
    kind, paused = _C._distributed_c10d.Reducer, [each.reducer for each in wrappers]
    rebuild, prepare = kind._rebuild_buckets, kind.prepare_for_backward

    def rebuilding(reducer: Any) -> bool:
        return reducer not in paused and bool(rebuild(reducer))

    def preparing(reducer: Any, outputs: Any) -> None:
        if reducer in paused:
            raise refusal
        prepare(reducer, outputs)

    with (
        patched(kind, "_rebuild_buckets", rebuilding),
        patched(kind, "prepare_for_backward", preparing),
    ):
        yield


def managed_by(ddp: Any) -> list[torch.Tensor]:
    """Return the parameters whose gradients a DDP wrapper averages, less those that it ignores."""
    return list(ddp._module_parameters)


def comm_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def issued_in(group: Any) -> int:
    """Return how many collectives this rank has issued in a group, or -1 if that is not counted."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return -1


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def reduction_in_stack() -> int:
    """The kind of the running reduction, for a torch whose operators do not show theirs.

    Each function of `torch.distributed` holds it in its options. DDP's own reductions are sums.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(dist.distributed_c10d):
            for value in frame.f_locals.values():
                if hasattr(type(value), "reduceOp"):
                    return int(value.reduceOp.op)
    return int(dist.ReduceOp.SUM.value)


def wraps_tensors(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, and those that it says it wraps, as a DTensor does its shard."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    inner = [getattr(tensor, name) for name in flatten(tensor)[0]] if flatten else []
    wrapped = (each for each in inner if isinstance(each, torch.Tensor))
    return [tensor, *(part for each in wrapped for part in parts_of(each))]


def compiled_from(value: Any) -> Any:
    """Like `uncompiled`, for compiled modules too."""
    if isinstance(value, torch.nn.Module):
        return value._modules.get("_orig_mod")
    return uncompiled(value)


def reduce_custom_op(operator: Any) -> tuple[Any, ...]:
    backward = (operator._backward_fn, operator._setup_context_fn)
    return _custom_op, (operator._qualname, operator._init_fn, operator._schema, backward)


def _custom_op(name: str, function: Any, schema: str, backward: tuple[Any, Any]) -> Any:
    if (known := torch._library.custom_ops.OPDEFS.get(name)) is not None:
        return known
    arguments = torch._C.parse_schema(f"op{schema}").arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    operator = torch.library.custom_op(name, function, mutates_args=written, schema=schema)
    if backward[0] is not None:
        operator.register_autograd(backward[0], setup_context=backward[1])
    return operator


def is_async_collective(operator: Any, args: tuple[Any, ...]) -> bool:
    """A collective that is not asynchronous runs on the current stream."""
    names = (
        [each.name for each in operator._schema.arguments] if operator.namespace == "c10d" else []
    )
    if "async_op" not in names:
        return bool(names)  # a send or a receive, or any collective of an older torch
    return all(args[names.index("async_op") :][:1])


def is_reducing(ddp: Any) -> bool:
    """After a backward pass that did not finish, DDP would refuse the next forward pass."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def abandon_reduction(ddp: Any) -> None:
    """This makes DDP rebuild its buckets again, which real steps must do and not replays."""
    ddp.reducer._reset_state()
    ddp._has_rebuilt_buckets = False


def script_attributes(module: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """The name, the value and a setter of each attribute of a scripted module but its children."""
    for name, value in _C._jit_debug_module_iterators(module._c)["named_attributes"]:
        if not isinstance(value, torch._C.ScriptModule | torch.jit.ScriptModule):
            yield name, value, functools.partial(module._c.setattr, name)


SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)


def script_class_name(target: Any) -> str:
    """Return the name of a `ScriptObject`'s class, such as `__torch__.torch.classes.my.Queue`."""
    return str(target._type().qualified_name())


def is_scripted(function: Any) -> bool:
    """A method of a class that is written in C++ has the same type, but no graph."""
    try:
        return function.graph is not None
    except RuntimeError:
        return False


def interpret(scripted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a scripted function or method without its executor, which counts and profiles calls."""
    values = [scripted.owner, *args] if isinstance(scripted, torch._C.ScriptMethod) else [*args]
    for argument in scripted.schema.arguments[len(values) :]:
        values.append(kwargs.get(argument.name, argument.default_value))
    return _C._jit_interpret_graph(scripted.inlined_graph, tuple(values))


def prepares_a_trace(profile: Any, prev_action: object, current_action: object) -> bool:
    """Whether that move starts a trace. Some backends subscribe before `PROFILER_STARTS`."""
    return profile.prepare_trace in profile.action_map.get((prev_action, current_action), ())


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled())


def process_groups() -> dict[str, Any]:
    """Those that this rank belongs to, under names that their other members use too."""
    return {name_of_group(group): group for group in dist.distributed_c10d._world.pg_map}


def name_of_group(group: Any) -> str:
    return f"{group.group_name}@{dist.get_global_rank(group, 0)}"


def is_coalescing(group: Any) -> bool:
    """Whether its operations are being gathered into one launch, as `batch_isend_irecv` does."""
    return group in dist.distributed_c10d._world.pg_coalesce_state


def coalescing(group: Any, device: torch.device) -> Any:
    return dist._coalescing_manager(group, device, async_ops=True)


def uses_nccl() -> bool:
    backends = list(dist.distributed_c10d._world.pg_backend_config.values())
    return any("nccl" in backend for backend in backends)


_FLIGHT_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_FLIGHT_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
FLIGHT_RECORDER_VARIABLE = _FLIGHT_RECORDER_VARIABLES[torch.__version__ < "2.8"]


def turn_on_flight_recorder() -> None:
    """Give it the size that torch 2.11 gives it. Torch reads this as its first group is made."""
    if torch.__version__ < "2.11" and not any(map(os.getenv, _FLIGHT_RECORDER_VARIABLES)):
        os.environ[FLIGHT_RECORDER_VARIABLE] = "2000"


def _flight_recorder_is_on() -> bool:
    """This is known only where it is on by default, since a variable may have been set too late."""
    size = next(filter(None, map(os.getenv, _FLIGHT_RECORDER_VARIABLES)), "2000")
    return torch.__version__ >= "2.11" and size != "0" and not _reading_nccl_is_unsafe()


def _reading_nccl_is_unsafe() -> bool:
    """Before torch 2.14 it can query an event that is being freed, unless torch caches those."""
    frees_events = os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1").lower()[:1] in ("0", "n", "f")
    return frees_events and torch.__version__ < "2.14"


def _flight_dump(backend: str, entries: bool, frames: bool = False) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _FLIGHT_RECORDERS[backend], None)
    if entries and backend == "nccl" and _reading_nccl_is_unsafe():
        return {}
    return dict(pickle.loads(dump(entries, frames, False))) if dump else {}


def nccl_history() -> list[str] | None:
    """The names of this rank's NCCL operations. None if the Flight Recorder lacks some."""
    entries = _flight_dump("nccl", entries=True).get("entries", [])
    is_whole = entries[0]["record_id"] == 0 if entries else _flight_recorder_is_on()
    return [entry["profiling_name"] for entry in entries] if is_whole else None


class FlightRecord(NamedTuple):
    """One collective in the Flight Recorder."""

    group: str
    number: int
    operator: str
    sizes: list[list[int]]
    dtype: str
    frames: list[tuple[str, int, str]]
    time: int
    is_done: bool


def flight_groups() -> dict[str, str]:
    """By a record's `group`: a name that all of its ranks use."""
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
    """For each group, the last operation to be issued and the last to finish. This is quick."""
    dumps = (_flight_dump(backend, entries=False) for backend in _recording_backends())
    groups = (each for dump in dumps for each in dump.get("pg_status", {}).values())
    return [
        (int(g["last_enqueued_collective"]), int(g["last_completed_collective"])) for g in groups
    ]


def flight_records() -> list[FlightRecord]:
    """Return the collectives in the Flight Recorder, without sends and receives."""
    dumps = {each: _flight_dump(each, entries=True, frames=True) for each in _recording_backends()}
    return [record for each in dumps for record in records_in(each, dumps[each].get("entries", []))]


def records_in(backend: str, entries: list[dict[str, Any]]) -> Iterator[FlightRecord]:
    """A gloo entry's `state` stays "scheduled" when it is done. An entry inside one of NCCL's
    coalesced launches never ends at all, but NCCL finishes a group's collectives in order."""

    def is_done(entry: dict[str, Any]) -> bool:
        return bool(entry["retired"] or entry["state"] == "completed")

    collectives = [each for each in entries if not each["is_p2p"]]
    ended = (each for each in collectives if backend == "nccl" and is_done(each))
    latest = {each["process_group"][0]: each["collective_seq_id"] for each in ended}
    for each in collectives:
        group, number = each["process_group"][0], each["collective_seq_id"]
        operator = each["profiling_name"].partition(":")[2].partition(" ")[0]
        if operator not in ("", "coalesced", "send", "recv"):
            yield FlightRecord(
                f"{backend} {group}",
                number,
                operator,
                each["input_sizes"],
                "".join(each["input_dtypes"][:1]).lower(),
                [(frame["filename"], frame["line"], frame["name"]) for frame in each["frames"]],
                each["time_created_ns"],
                is_done(each) or number <= latest.get(group, 0),
            )


@functools.cache
def argument_names(operator: str) -> list[str]:
    return [each.name for each in torch._C._get_schema(operator, "").arguments]


def unboxed(value: Any, kind: str) -> Any:
    """A process group or a work, as an operator's Python kernel gets it."""
    return getattr(dist, kind).unbox(value)


def backend_of(group: Any, device: torch.device) -> str:
    return str(group._get_backend(device).name())


def has_kernel(operator: str, backend: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator, backend))


_record_memory_history = getattr(torch.cuda.memory, MEMORY_HISTORY_SWITCHES[0])


def keep_memory_history(entries: int) -> None:
    """Start the allocator's history afresh, with no stacks. 0 turns it off."""
    _record_memory_history(None, None, "python", 1)
    if entries:
        _record_memory_history("all", None, "python", entries)


def has_memory_history() -> bool:
    return bool(_C._cuda_isHistoryEnabled())


def memory_snapshot() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot())


def demangled(name: str) -> str:
    return str(_C._demangle(name))


def memory_segments() -> list[dict[str, Any]]:
    """Without the allocator's history, which takes far longer to read, where torch can skip it."""
    options = {"include_traces": False} if _SKIPS_TRACES else {}
    return list(torch.cuda.memory_snapshot(**options))


def call_composite(operator: str, *args: Any, **kwargs: Any) -> Any:
    """Run an operator through its `out=` form. Unlike a boxed kernel, this takes plain numbers."""
    found = _overload(f"aten::{operator}")
    return found._op_dk(_C.DispatchKey.CompositeExplicitAutogradNonFunctional, *args, **kwargs)


def tensor_places(operator: str) -> list[int]:
    """Which of an operator's positional arguments must be tensors."""
    arguments = _C._get_schema(*operator.partition(".")[::2]).arguments
    return [
        i for i, each in enumerate(arguments) if str(each.type) == "Tensor" and not each.kwarg_only
    ]
