"""The private API of torch that the isolation policy uses."""

from __future__ import annotations

from typing import Any

GENERATED_MODULES = "torch._inductor.runtime.compile_tasks"
"""The code that inductor generates is loaded as modules of this one."""
STORAGE_CLASS = "torch._C.StorageBase"
WRITING_TO_A_PATH = "torch.serialization._open_zipfile_writer_file.__init__ torch._C.save"
"""These are behind `torch.save` and `torch.jit.save`."""


def script_class_name(target: Any) -> str:
    """Return the name of a `ScriptObject`'s class, such as `__torch__.torch.classes.my.Queue`."""
    return str(target._type().qualified_name())
