"""SyncGuard finds CUDA races, and explains crashes, NaNs and hangs, while a PyTorch job runs.

Use `Guard` in a plain loop, `check` on one call, and `assert_no_races` in a test. The packages
`lightning_syncguard`, `ignite_syncguard` and `transformers_syncguard` each have a `SyncGuard` for
their framework, and `syncguard run train.py` guards a script that is left unchanged.

Only the names in `__all__` are public.
"""

from syncguard import options, report
from syncguard.base import torch_private
from syncguard.base.process import is_replaying
from syncguard.findings import Finding, Frame, Site, SyncGuardError
from syncguard.guard import Guard
from syncguard.once import assert_no_races, check
from syncguard.pickling import removed_modules
from syncguard.report import Report
from syncguard.reporting import console, html
from syncguard.version import __version__

__all__ = [
    "Finding",
    "Frame",
    "Guard",
    "Report",
    "Site",
    "SyncGuardError",
    "__version__",
    "assert_no_races",
    "check",
    "is_replaying",
]

report.renderers.update(text=console.render_report, html=html.render_fragment)
__path__.extend(removed_modules.__path__)

# This cannot wait for a guard, which is often made after the process group.
if not options.is_switched_off():
    torch_private.turn_on_flight_recorder()
