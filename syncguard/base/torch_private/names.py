"""Lists the files, modules, classes and symbols by which the guard recognizes torch's internals."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint

_C: Any = torch._C
DISPATCH_FILES = ("torch/_ops.py", "torch/_compile.py", "torch/_dynamo/eval_frame.py")
"""Frames of these files lie between an operator's caller and a dispatch mode."""
WRAPPER_PATHS = (
    *("torch/_tensor", "torch/functional.py", "torch/nn/", "torch/cuda/", "torch/accelerator/"),
    *("torch/autograd/", "torch/utils/checkpoint.py", "torch/utils/_contextlib.py"),
    *("torch/amp/autocast_mode.py", "torch/_jit_internal.py", "torch/overrides.py"),
    *("torch/_ops.py", "torch/library.py", "torch/_library/", "torch/_custom_op"),
    *("torch/_higher_order_ops/", "torch/_subclasses/", "torch/utils/_python_dispatch.py"),
    *("torch/utils/_device.py", "torch/utils/_pytree.py", "torch/utils/_stats.py"),
    *("torch/_compile.py", "torch/_dynamo/", "torch/_functorch/", "torch/_inductor/", "torch/fx/"),
)
"""These are the path prefixes of torch's files that only carry out their caller's request.

Those files hold torch's tensor methods and layers, and the wrappers of autograd, the dispatcher,
custom operators and the compiler. Its optimizers and distributed code make choices of their own.
"""
GENERATED_FILES = re.compile(
    r"^<eval_with_key|(^|/)fx_generated_\w+\.py$|torchinductor|/(?P<key>\w\w)/c(?P=key)\w{49}\.py$"
)
"""This matches the files of FX graphs and of Inductor's code, wherever its cache has been put."""
INDUCTORS_LAUNCHER = ("<string>", "launcher")
"""This is the file and function name of the launcher that Inductor makes with `exec` for each
Triton kernel."""
APPLIES_A_FUNCTION = ("torch/autograd/function.py", "apply")
"""Both passes of a custom `autograd.Function` are called from this file and function."""
JOIN_FILE = "torch/distributed/algorithms/join.py"
"""A rank that has run out of batches under `Join` issues its collectives from this file."""
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
PRINTING_FILE = "torch/_tensor_str.py"
"""This is torch's file that reads a tensor's values in order to print them."""
COLLECTIVES_FILE = "distributed_c10d.py"
"""A stack that passes through this file is inside a function of `torch.distributed`."""
SERIALIZATION_FILE = torch.serialization.__file__
"""`torch.save` and its writers are in this file."""
SLOW_FILES = ("torch/_dynamo/convert_frame", "torch/_inductor/compile", "torch/serialization")
"""A thread in one of these files is compiling, saving or loading, which can take minutes."""
COMPILING_MODULES = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch._inductor.codecache",
    "torch._inductor.cudagraph_trees",
    "torch._inductor.runtime",
    "torch._functorch._aot_autograd.autograd_cache",
)
"""Code in these modules compiles a function or loads one. The first is where compiling starts."""
COMPILED_CALL_FILES = ("torch/_functorch/_aot_autograd/runtime_wrappers.py",)
"""A compiled function calls its graphs, and their backward passes, through these files."""
COMPILED_CALL_MODULE = "torch._dynamo.eval_frame"
"""Each call of a compiled function passes through this module."""
BACKGROUND_MODULES = ("torch.utils.data._utils.pin_memory", "torch._inductor")
"""Torch runs helper threads of its own in these modules."""
STORE_MODULES = ("torch._C._distributed_c10d", dist.Store.__module__)
"""The methods of a distributed store belong to these modules."""
WRITING_CLASSES = (dist.Store, _C.ScriptModule, _C.ScriptFunction)
"""These native classes have methods that write to a file or to a distributed store."""
GENERATED_MODULES = "torch._inductor.runtime.compile_tasks"
"""The modules that Inductor generates have names that start with this prefix."""
STORAGE_CLASS = "torch._C.StorageBase"
WRITING_TO_A_PATH = "torch.serialization._open_zipfile_writer_file.__init__ torch._C.save"
"""These are the names, separated by a space, of the functions in which `torch.save` and
`torch.jit.save` open their files."""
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
"""These packages hold the machinery and the caches of torch.compile and the dispatcher."""
SAVE_WRITERS = ((torch.serialization, "_save"), (torch.serialization, "_legacy_save"))
"""These are the owner and name of each function that does the writing for `torch.save`. The first
argument of each is the object to save."""
THREAD_NAMES = ("pt_autograd", "pt_nccl")
"""These are the name prefixes by which `cuda/_recorder.c` recognizes autograd's and NCCL's
threads."""
ALLOCATOR_SYMBOL = "_ZN3c1015GetCPUAllocatorEv"
"""A shared object in which this symbol resolves is torch, or links it."""
ALLOCATING_SYMBOLS = re.compile(rb"^_ZN(2at|3c10).*(Allocator|empty_|_pin_memory)")
"""This matches the mangled names of the C++ functions through which torch allocates memory."""
TENSOR_SPEC_CLASS = "torch.distributed.tensor._dtensor_spec.DTensorSpec"
GENERATOR_CLASS = "torch._C.Generator"
WORK_CLASSES = "torch.distributed.distributed_c10d.Work torch._C._distributed_c10d.Work"
"""These are the class names, separated by a space, that the handle of an asynchronous collective
has in different torch releases."""
PREPARES_A_PROFILE = "torch.autograd.profiler.profile._prepare_trace"
"""Every way to start torch's profiler calls this method."""
