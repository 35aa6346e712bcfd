"""Holds every use of torch's private API, in one module for each subject.

The rest of the guard reads these names from the package, as in `torch_private.version(tensor)`.
`tests/base/test_private_api.py` fails when torch moves one of the things behind them. Where the
supported releases differ, a constant chooses the way, and `scripts/test-oldest` runs the older one.
"""

# ruff: noqa: F403
from syncguard.base.torch_private.autograd import *
from syncguard.base.torch_private.compiler import *
from syncguard.base.torch_private.cuda import *
from syncguard.base.torch_private.dispatcher import *

# Stored capsules name this function by its path in this module.
from syncguard.base.torch_private.dispatcher import _custom_op  # noqa: F401
from syncguard.base.torch_private.distributed import *
from syncguard.base.torch_private.flight_recorder import *
from syncguard.base.torch_private.names import *
from syncguard.base.torch_private.nodes import *
from syncguard.base.torch_private.tensors import *
