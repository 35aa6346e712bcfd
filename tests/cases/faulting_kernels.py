"""Kernels that fault on batch 7, where no breadcrumb is left. Only GPU tests import this.

`kernel` is the name that a finding should give, and `fault` its words for what went wrong.
"""

import functools
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import torch
import triton
import triton.language as tl

from tests import releases
from tests.cases.base import CLASSES, WIDTH
from tests.cases.crashes import BAD_STEP, CompiledLookup, Crash

ILLEGAL = "an illegal memory access"


@triton.jit
def copy_rows(table, ids, rows, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(rows + row * WIDTH + columns, tl.load(table + tl.load(ids + row) * WIDTH + columns))


class Illegal(Crash):
    bad_label, kernel, fault = 1 << 30, "copy_rows", ILLEGAL


class InTriton(Illegal):
    def forward(self, batch):
        inputs, ids = batch
        rows, table = torch.empty_like(inputs), self.head.weight.detach()
        copy_rows[(len(ids),)](table, ids % CLASSES, rows, WIDTH)
        copy_rows[(len(ids),)](table, ids, rows, WIDTH)  # culprit
        copy_rows[(len(ids),)](table, ids % CLASSES, rows, WIDTH)
        return self.loss(self.trunk(inputs + rows), ids % CLASSES)


class OnASideStream(Illegal):
    def build(self):
        self.side = torch.cuda.Stream()

    def forward(self, batch):
        inputs, ids = batch
        rows, table = torch.empty_like(inputs), self.head.weight.detach()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            copy_rows[(len(ids),)](table, ids, rows, WIDTH)  # culprit
        torch.cuda.current_stream().wait_stream(self.side)
        return self.loss(self.trunk(inputs + rows), ids % CLASSES)


class InAGraph(Illegal):
    kernel = "a CUDA graph"

    def build(self):
        self.table, self.graph = torch.randn(CLASSES, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
        self.ids = torch.zeros(256, dtype=torch.long, device="cuda")
        self.looked_up = torch.zeros(256, WIDTH, device="cuda")
        copy_rows[(256,)](self.table, self.ids, self.looked_up, WIDTH)
        with torch.cuda.graph(self.graph):
            copy_rows[(256,)](self.table, self.ids, self.looked_up, WIDTH)

    def forward(self, batch):
        inputs, ids = batch
        self.ids.copy_(ids)
        self.graph.replay()  # culprit
        return self.loss(self.trunk(inputs + self.looked_up), ids % CLASSES)


class InACustomBackward(Illegal):
    class Shuffled(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, ids):
            context.save_for_backward(ids)
            return hidden * 2

        @staticmethod
        def backward(context, gradient):
            (ids,), gradient = context.saved_tensors, gradient.contiguous()
            rows = torch.empty_like(gradient)
            copy_rows[(len(ids),)](gradient, ids, rows, WIDTH)  # culprit
            return rows, None

    def forward(self, batch):
        inputs, ids = batch
        hidden = self.Shuffled.apply(self.trunk(inputs), ids % CLASSES)
        hidden = self.Shuffled.apply(hidden, ids)  # culprit
        hidden = self.Shuffled.apply(hidden, ids % CLASSES)
        return self.loss(hidden, ids % CLASSES)


class InTorchsBackward(Crash):
    """A buffer of indices is refilled behind autograd's back."""

    bad_label, kernel, fault = WIDTH, "_scatter_gather_elementwise_kernel", "an assert"

    def forward(self, batch):
        inputs, ids = batch
        hidden, columns = self.trunk(inputs), (ids % CLASSES)[:, None]
        picked = hidden.gather(1, columns)  # culprit
        first = hidden.gather(1, torch.zeros_like(columns))
        columns.data.copy_(ids[:, None])
        return self.loss(hidden * picked * first, ids % CLASSES)


class InCompiledCode(CompiledLookup):
    kernel, fault = "triton_poi_fused_add_index", "an assert"

    def build(self):
        super().build()
        self.table.requires_grad_(False)  # atomic additions would make the twin's results vary

    def forward(self, batch):
        inputs, labels = batch
        mixed = self.lookup(inputs, labels)  # culprit
        return self.loss(self.trunk(mixed), labels % CLASSES)


_EXTENSION = """
#include <Python.h>
namespace { template <typename T> __global__ void clear_at(char *bytes, long *offsets) {
    *(T *)(bytes + offsets[threadIdx.x]) = 0;
} }
static PyObject *clear(PyObject *, PyObject *args) {
    unsigned long long bytes, offsets;
    if (!PyArg_ParseTuple(args, "KK", &bytes, &offsets)) return NULL;
    clear_at<float><<<1, 32>>>((char *)bytes, (long *)offsets);
    Py_RETURN_NONE;
}
static PyMethodDef functions[] = {{"clear", clear, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "clearing", NULL, -1, functions};
PyMODINIT_FUNC PyInit_clearing(void) { return PyModule_Create(&definition); }
"""


@functools.cache
def extension():
    if not (built := Path("clearing.so").absolute()).exists():
        Path("clearing.cu").write_text(_EXTENSION)
        flags = ["-shared", "-Xcompiler", "-fPIC", "-I", sysconfig.get_path("include")]
        subprocess.run(["nvcc", *flags, "-arch=native", "clearing.cu", "-o", built], check=True)
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("clearing", built)
    )


class InAnExtension(Crash):
    bad_label, kernel, fault = 1001, "clear_at", "a misaligned access"

    def build(self):
        extension()

    def forward(self, batch):
        inputs, ids = batch
        inputs, offsets = inputs.clone(), torch.where(ids < CLASSES, 4 * ids, ids)
        extension().clear(inputs.data_ptr(), offsets.data_ptr())  # culprit
        return self.loss(self.trunk(inputs), ids % CLASSES)


class LongDocument(Crash):
    """Liger-Kernel's issue 803: in 0.6.0, a row's offset in RMSNorm wraps at 2^31 elements."""

    kernel, fault = "_rms_norm_", ILLEGAL  # the forward one may only spoil other memory

    def build(self):
        releases.use("liger_kernel", "0.6.1" if self.fixed else "0.6.0")
        self.words = torch.nn.Embedding(CLASSES, 4096, dtype=torch.bfloat16)
        self.gain = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))

    def host_batch(self, step):
        return torch.randint(CLASSES, (1, 560_000 if step == BAD_STEP else 2048))

    def forward(self, tokens):
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        hidden = LigerRMSNormFunction.apply(self.words(tokens), self.gain, 1e-6)  # culprit
        return self.loss(hidden[0, :256, :WIDTH].float(), tokens[0, :256])


class BoxOfAnotherImage(Crash):
    """A box has its image's number in the dataset, where `roi_align` wants its row in the batch."""

    bad_label, kernel, fault = 1 << 20, "roi_align_forward", ILLEGAL

    def forward(self, batch):
        from torchvision.ops import roi_align

        inputs, ids = batch
        images, corners = inputs.view(-1, 1, 32, 32), inputs.new_tensor([0, 0, 31, 31])
        boxes = torch.cat([ids[:, None].float(), corners.expand(len(ids), 4)], dim=1)
        crops = roi_align(images, boxes, output_size=32)  # culprit
        return self.loss(self.trunk(crops.flatten(1)), ids % CLASSES)


CASES = [
    InTriton,
    OnASideStream,
    InAGraph,
    InACustomBackward,
    InTorchsBackward,
    InCompiledCode,
    InAnExtension,
    LongDocument,
    BoxOfAnotherImage,
]
