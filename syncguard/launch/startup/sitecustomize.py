"""Python runs this as it starts, since `syncguard run` puts its folder on PYTHONPATH.

It imports no torch: a script may set the environment first, and helper processes never need it.
"""

import contextlib
import importlib
import importlib.util
import os
import sys

with contextlib.suppress(ImportError):  # a child may be another installation's Python
    import wrapt

    if importlib.util.find_spec("syncguard") is not None:
        # If syncguard is what imports torch, the first does nothing and the second waits for it.
        wrapt.register_post_import_hook(lambda _: importlib.import_module("syncguard"), "torch")
        wrapt.register_post_import_hook("syncguard.launch.hooks:install", "syncguard")

# Run the environment's own sitecustomize, which this file has hidden.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is not None:
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, this)
