"""The private API of torch that the isolation policy uses."""

GENERATED_MODULES = "torch._inductor.runtime.compile_tasks"
"""The code that inductor generates is loaded as modules of this one."""
STORAGE_CLASS = "torch._C.StorageBase"
WRITING_TO_A_PATH = "torch.serialization._open_zipfile_writer_file.__init__ torch._C.save"
"""These are behind `torch.save` and `torch.jit.save`."""
