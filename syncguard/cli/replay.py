"""Implements `syncguard replay`, which runs a crash's launch-blocking retry again."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch

from syncguard.detectors.crashes import messages
from syncguard.reporting import console
from syncguard.reporting.text import printable, writable
from syncguard.retry import capsule, launcher, saved_batch
from syncguard.retry.subject import Subject

NO_FAULT, FAULT, BAD_USAGE, COULD_NOT_RUN = 0, 1, 2, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Retry a crashed step under CUDA_LAUNCH_BLOCKING=1. This loads a pickle, which can run "
        "any code: use it on your own files only. No other syncguard command loads one."
    )
    parser.epilog = (
        "exit codes: 0 the step ran without a fault, 1 the fault came back, 2 bad usage, "
        "3 the step could not be run"
    )
    parser.add_argument(
        "dirpath", metavar="DIR", type=Path, help="a crash's folder, or the guard's for its latest"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=600.0,
        help="the time limit for the retry (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        if not args.timeout > 0:
            raise capsule.CapsuleError(f"--timeout must be above 0, but is {args.timeout:g}")
        path = _capsule_in(args.dirpath)
        gpu = 0 if torch.cuda.is_available() else None
        attempts = launcher.run(path, gpu, args.timeout)
    except capsule.CapsuleError as error:
        print(f"syncguard replay: error: {printable(str(error))}", file=sys.stderr)
        return BAD_USAGE
    if attempts.fault is None and not attempts.race_likely:
        lines = ["[syncguard] The fault did not come back. Tried:", *attempts.tried]
        print(writable("\n  ".join(map(printable, lines)), sys.stdout))
        return NO_FAULT if attempts.passed else COULD_NOT_RUN
    subject = Subject(*saved_batch.load(path.parent))
    finding = messages.crash_finding(subject, None, attempts)
    print(writable(console.render_finding(finding), sys.stdout))
    return FAULT


def _capsule_in(dirpath: Path) -> Path:
    if not dirpath.is_dir():
        raise capsule.CapsuleError(f"{dirpath} is not a folder")
    found = [*dirpath.glob(capsule.FILE), *dirpath.glob(f"crash-*/{capsule.FILE}")]
    if not found:
        raise capsule.CapsuleError(f"{dirpath} holds no {capsule.FILE}, which a crash leaves")
    return max(found, key=lambda path: path.stat().st_mtime)
