"""Launchers and wrappers are passed over, in favour of the line that launched the kernel."""

import contextlib
import functools
import importlib
import inspect
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from syncguard.base import stacks, torch_private
from syncguard.findings import Frame

LIBRARY = """
    import contextlib, copy, functools
    import torch

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return through_custom_op(x)

    def through_custom_op(x):
        return torch.ops.wrappers.fails(x)

    def through_autograd(x):
        return Scale.apply(x)

    def through_decorators(x):
        wrapped = functools.singledispatch(contextlib.contextmanager(lambda: (yield))()(torch.cat))
        return wrapped([x, x[None]])

    def through_a_default_device(x):
        with torch.device("cpu"):
            return torch.cat([x, x[None]])

    def through_a_graph(x):
        graph = torch.fx.symbolic_trace(torch.nn.Linear(3, 3))
        return graph(x)
"""
KERNEL = """
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": 4})], key=[], do_bench=print)  # its own needs a GPU
    @triton.heuristics({"EVEN": lambda arguments: True})
    @triton.jit
    def fill(pointer, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(pointer + tl.arange(0, BLOCK), 1.0)

    def launch(x, grid):
        fill[grid](x)
"""
USERS = Frame(__file__, 1, "step")


@pytest.fixture
def install(monkeypatch):
    """Installs a module as `fused.triton.ops`, since libraries do have folders of that name."""

    def installed(source):
        folder = Path("site-packages/fused/triton").resolve()
        folder.mkdir(parents=True)
        (folder / "ops.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder.parents[1])
        return importlib.import_module("fused.triton.ops")

    yield installed
    for name in ("fused", "fused.triton", "fused.triton.ops"):
        sys.modules.pop(name, None)


@torch.library.custom_op("wrappers::fails", mutates_args=())
def fails(x: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("the kernel has failed")


def site_of_error(call):
    """The frames of this file that stand for the kernel are left out, as a real one has none."""
    with pytest.raises(Exception) as raised:
        call()
    stack = stacks.of_error(raised.value)
    return stacks.site_of("failed", stack[1:] if stack[0].file == __file__ else stack)


@pytest.mark.parametrize(
    ("function", "source"),
    [
        ("through_custom_op", "return torch.ops.wrappers.fails(x)"),
        ("through_autograd", "return torch.ops.wrappers.fails(x)"),
        ("through_decorators", "return wrapped([x, x[None]])"),
        ("through_a_default_device", "return torch.cat([x, x[None]])"),
        ("through_a_graph", "return graph(x)"),
    ],
)
def test_librarys_own_line_is_named(install, function, source):
    site = site_of_error(functools.partial(getattr(install(LIBRARY), function), torch.ones(4)))
    assert (site.file, site.library.package, site.library.source) == (__file__, "fused", source)


def test_line_that_launches_a_triton_kernel_is_named(install, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton", "3.3")  # before that, its autotuner drops `do_bench`
    library, seen = install(KERNEL), []
    library.launch(torch.zeros(4), lambda _: seen.append(stacks.capture()[1:]) or (1,))
    assert stacks.library_of(seen[0][0].file) == "triton"
    assert stacks.site_of("failed", seen[0]).library.source == "fill[grid](x)"


def test_inductors_launcher_and_code_are_nobodys(monkeypatch, tmp_path):
    """A recording or a traceback has the launcher's frame, which a captured stack leaves out."""
    from torch._inductor import codecache
    from torch._inductor.runtime import triton_heuristics

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    generated = codecache.get_path(codecache.code_hash("def call(): ..."), "py")[2]
    file, function = torch_private.INDUCTORS_LAUNCHER
    assert f"def {function}(" in inspect.getsource(triton_heuristics)
    stack = (
        Frame("/site-packages/triton/backends/nvidia/driver.py", 1, "__call__"),
        Frame(file, 1, function),
        Frame(triton_heuristics.__file__, 1, "run"),
        Frame(generated, 1, "call"),
        Frame(contextlib.__file__, 1, "inner"),
        USERS,
    )
    site = stacks.site_of("failed", stack)
    assert (site.file, site.library) == (__file__, None)


@pytest.mark.parametrize("file", ["gpytorch/nn/layer.py", "horovod/torch/cuda/sync.py"])
def test_library_with_a_folder_like_torchs_is_no_wrapper(file):
    assert stacks.library_line([Frame(f"/site-packages/{file}", 1, "forward"), USERS])


def test_each_wrapper_path_is_in_torch():
    home = Path(torch.__file__).parents[1]
    assert all(any(home.glob(f"{start}*")) for start in torch_private.WRAPPER_PATHS)
