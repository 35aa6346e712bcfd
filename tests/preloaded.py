"""Imported once by the server that forks new processes, so that each of them starts at once."""

import contextlib
import importlib

for name in (
    "tests.harness",
    "torch._dynamo",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
