"""Asks NVML whether other processes are computing on a GPU. A fault there would stall them all."""

from __future__ import annotations

import ctypes
import time
from ctypes import byref, c_uint, c_void_p

import torch

_SETTLES_S, _LOOKS_EVERY_S = 2.0, 0.1
"""These are how long a GPU must stay busy to count as in use, and the polling interval, in seconds.

NVML averages a GPU's use over up to a second, so at first it shows this process's own work.
"""
_MORE_THAN_NONE = 7
"""This is NVML's status when the list given for a GPU's processes is too short to hold them. It
still reports their number."""


def are_computing(gpu: int) -> bool:
    """Return whether other processes keep a GPU busy, or False if unsure.

    This process must have no work running on that GPU.
    """
    own = int(torch.cuda.is_initialized())
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    uuid, device = f"GPU-{torch.cuda.get_device_properties(gpu).uuid}".encode(), c_void_p()
    if nvml.nvmlInit_v2():
        return False
    try:
        if nvml.nvmlDeviceGetHandleByUUID(uuid, byref(device)):
            return False
        status = nvml.nvmlDeviceGetComputeRunningProcesses_v3(
            device, byref(count := c_uint()), None
        )
        # A container may hide the others, but then it hides this process too.
        is_alone = status == _MORE_THAN_NONE and count.value <= own
        return not is_alone and _stays_busy(nvml, device)
    finally:
        nvml.nvmlShutdown()


def _stays_busy(nvml: ctypes.CDLL, device: c_void_p) -> bool:
    until, percentages = time.monotonic() + _SETTLES_S, (c_uint * 2)()
    while not nvml.nvmlDeviceGetUtilizationRates(device, percentages) and percentages[0]:
        if time.monotonic() > until:
            return True
        time.sleep(_LOOKS_EVERY_S)
    return False
