"""Makes the guard take the ways that it has for torch 2.6, under any torch. Import it first."""

import torch

frames = torch._C._dynamo.eval_frame
actions = vars(frames).pop("_FrameAction", None)
if actions is not None:
    own_code_only = frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    frames.skip_code = lambda code: frames.set_code_exec_strategy(code, own_code_only)
get_kernel = vars(torch.library).pop("get_kernel", None)

from syncguard.base import torch_private  # noqa: E402

if actions is not None:
    frames._FrameAction = actions
if get_kernel is not None:
    torch.library.get_kernel = get_kernel
torch_private._MODES_SPARE_COMPILED_CODE = torch_private._SKIPS_TRACES = False
torch_private.OperatorMode.ignore_compile_internals = classmethod(lambda cls: False)
