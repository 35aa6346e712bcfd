"""Each section runs in processes of its own, and those that take times have the GPU alone."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path

ROOT = Path(__file__).parents[1]
ON_A_GPU = ("comparison", "steps", "checks", "crashes", "scaling", "budget", "soak", "watch")
SECTIONS = (*ON_A_GPU, "ranks")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--minutes", type=float, default=3, help="of each run in `budget`")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(sorted(unknown))}")
    gpus = subprocess.run("nvidia-smi -L", shell=True, capture_output=True, text=True).stdout
    if not gpus and set(args.sections or SECTIONS) & set(ON_A_GPU):
        parser.error("every section but `ranks` needs an NVIDIA GPU")
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    forkserver.set_forkserver_preload(["tests.preloaded"])
    forkserver.ensure_running()  # it does its imports while this process does its own
    import torch

    from benchmarks import checks, comparison, crashes, ranks, scale, steps

    print(f"{gpus.partition(' (')[0] or 'No GPU'}, torch {torch.__version__}", flush=True)
    sections = {
        "comparison": comparison.table,
        "steps": steps.unchecked,
        "checks": checks.checks,
        "crashes": crashes.crash_reports,
        "scaling": scale.scaling,
        "budget": lambda: steps.default_options(args.minutes),
        "soak": scale.soak,
        "watch": scale.long_watch,
        "ranks": ranks.merging,
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        finished = [_print(name, sections[name]) for name in args.sections or SECTIONS]
    return int(not all(finished))


def _print(name, section):
    """A section that fails does not take the later ones with it."""
    print(f"\n## {name}", flush=True)
    started = time.perf_counter()
    try:
        for line in section():
            print(line, flush=True)
    except Exception:
        traceback.print_exc()
        return False
    print(f"({time.perf_counter() - started:.0f} s)", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
