"""Each section runs in processes of its own, and those that take times have the GPU alone."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECTIONS = ("comparison", "steps", "checks", "crashes", "scaling", "budget", "soak")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--minutes", type=float, default=2, help="of each run in `budget`")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(sorted(unknown))}")
    gpus = subprocess.run("nvidia-smi -L", shell=True, capture_output=True, text=True).stdout
    if not gpus:
        parser.error("the benchmarks need an NVIDIA GPU")
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    import torch

    from benchmarks import comparison, cost, scale

    print(f"{gpus.partition(' (')[0]}, torch {torch.__version__}", flush=True)
    sections = {
        "comparison": comparison.table,
        "steps": cost.unchecked_steps,
        "checks": cost.checks,
        "crashes": cost.crash_reports,
        "scaling": scale.scaling,
        "budget": lambda: cost.default_options(args.minutes),
        "soak": scale.soak,
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in args.sections or SECTIONS:
            print(f"\n## {name}", flush=True)
            for line in sections[name]():
                print(line, flush=True)


if __name__ == "__main__":
    main()
