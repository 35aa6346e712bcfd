"""An extension that keeps the GIL while its thread calls an operator must not deadlock."""

import faulthandler
import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from syncguard.cuda.bounds import RULES
from syncguard.cuda.kernel_overrides import Overrides
from tests.processes import in_new_process

# It uses torch's C interface, since the C++ headers take half a minute to compile.
SOURCE = """
#include <Python.h>
int aoti_torch_empty_strided(int64_t, int64_t *, int64_t *, int, int, int, void **);
int aoti_torch_copy_(void *, void *, int), aoti_torch_dtype_float32(void);

static void *copy(void *unused) {
  int64_t one = 1;
  void *tensors[2];
  for (int i = 0; i < 2; i++)
    aoti_torch_empty_strided(1, &one, &one, aoti_torch_dtype_float32(), 0, -1, &tensors[i]);
  aoti_torch_copy_(tensors[0], tensors[1], 0);
  return NULL;
}

static PyObject *run(PyObject *self, PyObject *unused) {
#if ON_A_THREAD
  pthread_t thread;
  pthread_create(&thread, NULL, copy, NULL);
  pthread_join(thread, NULL);
#else
  copy(NULL);
#endif
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"run", run, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "copier", NULL, -1, methods};
PyMODINIT_FUNC PyInit_copier(void) { return PyModule_Create(&module); }
"""


def build(on_a_thread):
    libraries = Path(torch.__file__).parent / "lib"
    flags = [f"-DON_A_THREAD={on_a_thread:d}", f"-I{sysconfig.get_path('include')}", "-w"]
    links = [f"-L{libraries}", "-Wl,--no-as-needed", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    command = ["cc", "-shared", "-fPIC", *flags, "-xc", "-", *links, "-o", "copier.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)


def load():
    faulthandler.dump_traceback_later(60, exit=True)
    sys.path.insert(0, ".")
    return importlib.import_module("copier")


def in_a_real_step(loads_first):
    def handler(operator, args, kernel):
        calls.append(operator)
        return kernel(*args)

    calls = []
    if loads_first:
        load()
    overrides = Overrides(handler, ["copy_"], "CPU", in_real_steps=True)
    load().run()
    overrides.close()
    return calls, overrides.obstacle


def clamped_in_a_replay():
    def clamping(operator, args, kernel):
        return kernel(*(RULES[operator].clamp(args) if operator in RULES else args))

    copier, rows = load(), torch.tensor([0, 9])
    table = torch.tensor([[1.0], [2.0]], requires_grad=True)
    overrides = Overrides(clamping, [*RULES, "copy_"], "CPU")
    copier.run()
    (found := torch.nn.functional.embedding(rows, table)).sum().backward()
    (written := torch.zeros(2))[rows] = 3.0
    overrides.close()
    return found.tolist(), table.grad.tolist(), written.tolist()


def test_overrides_step_aside_for_an_extension_with_threads_and_replays_stay_clamped():
    build(on_a_thread=True)
    for loads_first in (True, False):
        calls, obstacle = in_new_process(in_a_real_step, loads_first)
        assert not calls and obstacle.startswith("copier.so may call operators")
    assert in_new_process(clamped_in_a_replay) == ([[1], [2]], [[1], [1]], [3, 3])


def test_extension_with_no_threads_changes_nothing():
    build(on_a_thread=False)
    assert in_new_process(in_a_real_step, True) == (["copy_"], "")


def large_operators_on_many_threads():
    from syncguard.detectors.recordings.host_accesses import HostAccesses

    faulthandler.dump_traceback_later(60, exit=True)
    torch.set_num_threads(4)
    values, rows = torch.rand(8, 256, 256), torch.randint(8, (64,))
    accesses, indexing = HostAccesses(), Overrides(lambda _, args, kernel: kernel(*args))
    for name in ("sum", "mean", "max", "min", "amax", "argmax", "any", "var", "std", "norm", "exp"):
        getattr(values, name)(), getattr(values.mT, name)()
    for name in ("sum", "max", "amin", "argmin", "sort", "cumsum", "softmax", "log_softmax", "var"):
        getattr(values, name)(0), getattr(values, name)(2)
    values.topk(4), values.nonzero(), values @ values, values[0] @ values[1], values[rows]
    torch.cat([values, values.mT], 1), values.mT.clone().copy_(values).uniform_().normal_()
    accesses.close(), indexing.close()
    return accesses.calls


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="no kernel is replaced")
def test_torchs_own_threads_need_no_gil_inside_a_replaced_kernel():
    assert in_new_process(large_operators_on_many_threads) > 40
