"""Fails when a private name that the guard relies on moves."""

import ctypes
import inspect
import mmap
import os
import pickle
import pkgutil
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from syncguard.base import python_private, torch_private
from syncguard.base.torch_private import GENERATED_MODULES, script_class_name
from syncguard.cuda.bounds import RULES
from syncguard.cuda.memory_history import history_from
from syncguard.state import policy, stop_types
from tests.expectations import needs_flight_recorder

HOME = os.path.dirname(os.path.dirname(torch.__file__))


def test_torch_files_and_names():
    for file in (
        *torch_private.DISPATCH_FILES,
        *torch_private.COMPILED_CALL_FILES,
        torch_private.PRINTING_FILE,
    ):
        assert os.path.exists(os.path.join(HOME, file))
    assert all(any(Path(HOME).glob(f"{start}*")) for start in torch_private.SLOW_FILES)
    assert torch.distributed.distributed_c10d.__file__.endswith(torch_private.COLLECTIVES_FILE)
    for package in torch_private.COMPILER_PACKAGES:
        __import__(package)
    assert hasattr(torch.autograd.graph, torch_private.ENTERS_BACKWARD)
    assert all(hasattr(torch.ones(1), name) for name in torch_private.TENSOR_HOOKS)
    assert set(torch_private.MODULE_TABLES) <= set(vars(torch.nn.Module()))
    loader_iterator = type(iter(torch.utils.data.DataLoader([1])))
    assert stop_types.descends_from(loader_iterator, torch_private.LOADER_ITERATOR)
    hooks, cached, *modes = torch_private.global_state().values()
    assert all(isinstance(each, dict) for each in (*hooks, cached)) and modes == [[], []]


def test_torch_modules_that_the_fence_knows():
    compiled_call, store = torch_private.COMPILED_CALL_MODULE, torch_private.STORE_MODULES[0]
    for name in (
        *torch_private.COMPILING_MODULES,
        *torch_private.BACKGROUND_MODULES,
        compiled_call,
        GENERATED_MODULES,
    ):
        __import__(name)
    assert torch.distributed.Store.set.__module__ == store
    assert "PyTorchFileWriter" in inspect.getsource(torch.serialization._open_zipfile_writer_file)
    assert not torch_private.is_profiling()


def test_torch_classes_and_methods_that_the_policy_names():
    for name in (torch_private.TENSOR_SPEC_CLASS, torch_private.PREPARES_A_PROFILE):
        assert callable(pkgutil.resolve_name(name))
    assert stop_types.name_of(torch.Generator) == torch_private.GENERATOR_CLASS
    assert stop_types.name_of(torch.distributed.Work) in torch_private.WORK_CLASSES.split()


def test_torch_native_names():
    assert hasattr(ctypes.CDLL(torch._C.__file__), torch_private.ALLOCATOR_SYMBOL)
    source = (Path(__file__).parents[2] / "syncguard/cuda/_recorder.c").read_text()
    assert all(f'"{name}"' in source for name in torch_private.THREAD_NAMES)
    with (
        open(Path(HOME, "torch/lib/libtorch_cpu.so"), "rb") as library,
        mmap.mmap(library.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        assert contents.find(torch_private.THREAD_NAMES[0].encode()) > 0


def test_name_that_stored_capsules_hold_for_a_custom_operator():
    assert callable(pickle.loads(b"csyncguard.base.torch_private\n_custom_op\n."))


def test_python_internals():
    callbacks = weakref.WeakKeyDictionary()._remove, weakref.WeakSet()._remove
    assert tuple(each.__name__ for each in callbacks) == python_private.WEAK_CALLBACKS
    numbers = {1, 2}
    assert not python_private.has_lost_members(numbers)
    numbers.remove(1)
    assert python_private.has_lost_members(numbers)
    assert python_private.is_native_class(dict) and python_private.is_native_class(torch.Generator)
    assert not python_private.is_native_class(type("Empty", (), {"__slots__": ()}))
    assert python_private.IMPORTS_A_MODULE.co_varnames[0] == "spec"


def test_name_of_a_script_objects_class():
    weight = torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)
    name = script_class_name(torch.ops.quantized.linear_prepack(weight))
    assert name.startswith("__torch__.torch.classes.quantized.")


def test_each_class_that_the_policy_saves_still_has_its_name():
    import pandas
    import tokenizers

    frame = pandas.DataFrame({"kind": pandas.Categorical(["a"])})
    samples = [
        *(torch.ones(1), torch.nn.Identity(), torch.Generator(), torch.ones(1).untyped_storage()),
        *(np.ones(1), np.random.default_rng(), np.random.PCG64(), np.random.RandomState()),
        *(frame._mgr, frame._mgr.blocks[0], frame["kind"].array),
        tokenizers.Tokenizer(tokenizers.models.BPE()),
    ]
    for sample in samples:
        rules = (policy.own_rule(stop_types.name_of(each)) for each in type(sample).__mro__)
        assert any(rule and rule.treatment is policy.Treatment.SAVED for rule in rules), type(
            sample
        )


def test_torch_cuda_calls_what_is_patched():
    assert torch_private.DEVICE_SYNCS[0][1] in inspect.getsource(torch.cuda.synchronize)
    assert "event.record(self)" in inspect.getsource(torch.cuda.Stream.record_event)
    assert "event.wait(self)" in inspect.getsource(torch.cuda.Stream.wait_event)
    assert callable(torch.cuda._sleep)


def test_torch_autograd():
    weight, nodes = torch.ones(1, requires_grad=True), []
    number = torch_private.next_node_number()
    result = weight * 2
    result.register_hook(
        lambda _: nodes.append((torch_private.running_node(), torch_private.in_backward()))
    )
    result.backward()
    assert nodes == [(("MulBackward0", number), True)] and not torch_private.in_backward()
    torch_private.set_version(weight, 7)
    assert torch_private.version(weight) == 7
    assert torch_private.view_base(weight[:1]) is weight


def test_wrapper_tensor_names_its_parts():
    from torch.distributed.tensor import DTensor

    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    outer, *inner = torch_private.parts_of(nested)
    assert outer is nested and any(each.shape == (5,) for each in inner)
    assert callable(DTensor.__tensor_flatten__)


def test_torch_compile():
    module = torch.nn.ReLU()
    assert torch_private.compiled_from(torch.compile(module)) is module
    assert torch_private.compiled_from(torch.compile(test_torch_compile)) is test_torch_compile


def test_function_behind_torchscript():
    def double(x):
        return x * 2

    assert torch_private.scripted_from(torch.jit.script(double)) is double
    assert torch_private.scripted_from(double) is None


def test_operators_print_as_their_paths():
    operators = torch.ops.aten.mul, torch.ops.aten.mul.Tensor
    assert all(isinstance(each, torch_private.OPERATOR_TYPES) for each in operators)
    assert list(map(str, operators)) == ["aten.mul", "aten.mul.Tensor"]


def test_operator_mode_sees_one_name_with_and_without_inference_mode():
    class Names(torch_private.OperatorMode):
        def run(self, operator, args, kwargs):
            names.append(operator.name())
            return operator(*args, **kwargs)

    value, names = torch.ones(()), []
    for inference in (False, True):
        with torch.inference_mode(inference), Names():
            bool(value)
    assert names == ["aten::_local_scalar_dense"] * 2


def test_collectives_say_whether_they_are_asynchronous():
    gather = torch.ops.c10d._allgather_base_.default
    assert torch_private.is_async_collective(gather, (None, None, None))
    can_block = "async_op" in torch_private.argument_names("c10d::_allgather_base_")
    assert torch_private.is_async_collective(gather, (None, None, None, False)) != can_block


def test_every_operator_in_the_table_exists():
    assert all(torch_private.tensor_places(f"aten::{name}") for name in RULES)


def test_torch_profiler_calls_what_is_patched():
    for owner, name in (torch_private.PROFILER_STARTS, torch_private.PROFILER_ENDS):
        assert f"{name}(" in inspect.getsource(owner.profile)


def test_torch_memory_history():
    memory = torch.cuda.memory
    switching = inspect.getsource(memory._record_memory_history)
    assert all(name in switching for name in torch_private.MEMORY_HISTORY_SWITCHES)
    names = list(inspect.signature(memory._record_memory_history_impl).parameters)
    assert names[:4] == ["enabled", "context", "stacks", "max_entries"]
    assert "def _cuda_isHistoryEnabled" in Path(HOME, "torch/_C/__init__.pyi").read_text()
    assert callable(memory._snapshot)


def test_backward_calls():
    backward = inspect.getsource(torch.autograd.backward)
    assert all(name in backward for name in torch_private.BACKWARD_CALLS)


@pytest.mark.gpu
def test_torch_memory_snapshot():
    torch_private.keep_memory_history(16)
    before, tensor = time.time_ns(), torch.empty(100, device="cuda")
    history = history_from(torch_private.memory_snapshot(), 0, 16)
    torch_private.keep_memory_history(0)
    time_ns, *event = history.events[-1]
    assert event == ["alloc", tensor.data_ptr(), tensor.nbytes, 0] and abs(time_ns - before) < 10e9


@pytest.mark.gpu
def test_handle_of_the_current_stream():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch_private.current_stream_handle(side.device_index) == side.cuda_stream


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot pause tracing")
def test_untraced_call_is_hidden_from_the_profile_function_even_if_it_raises():
    def hidden():
        raise KeyError

    def seen():
        pass

    codes = []
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    try:
        with pytest.raises(KeyError):
            python_private.call_untraced(hidden)
        seen()
    finally:
        sys.setprofile(None)
    assert seen.__code__ in codes and hidden.__code__ not in codes


def test_demangling():
    assert torch_private.demangled("_Z4copyPKfPf") == "copy(float const*, float*)"


@needs_flight_recorder
def test_flight_recorder():
    torch.distributed.init_process_group(
        "gloo", "file://" + os.path.abspath("store"), rank=0, world_size=1
    )
    started = time.time_ns()
    torch.distributed.all_reduce(torch.ones(2, 3))
    record = torch_private.flight_records()[-1]
    assert record[1:5] == (1, "all_reduce", [[2, 3]], "float") and started <= record.time
    assert record.group in torch_private.flight_groups() and torch_private.flight_status()
    assert any(file == __file__ for file, _, _ in record.frames)
    assert os.path.exists(os.path.join(HOME, torch_private.JOIN_FILE))


def test_autograds_running_node_can_be_read_from_memory():
    layout, seen = torch_private.autograd_layout(), []
    storage_at = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(
        ("__tls_get_addr", ctypes.CDLL(None))
    )

    def read_number(gradient):
        slot = storage_at((ctypes.c_size_t * 2)(layout.module, layout.offset))
        node = ctypes.c_size_t.from_address(slot).value
        seen.append(ctypes.c_uint64.from_address(node + layout.number_offset).value)

    result = torch.ones((), requires_grad=True).exp()
    next_number = ctypes.CFUNCTYPE(ctypes.c_uint64)(layout.next_number)()
    result.register_hook(read_number)
    result.backward()
    assert seen == [next_number - 1] == [torch_private.next_node_number() - 1]
    file, function = torch_private.APPLIES_A_FUNCTION
    assert inspect.getfile(getattr(torch.autograd.Function, function)).endswith(file)
