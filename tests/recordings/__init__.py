"""Saves recordings made on a GPU, so that the analysis can be worked on without one."""

import base64
import json
import lzma
import re
from pathlib import Path

from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.recording import Entry, KernelInfo, MemoryEvent, MemoryHistory, Recording
from syncguard.findings import Frame

FOLDER = Path(__file__).parent
_WITHIN_A_PACKAGE = re.compile(r".*/(site-packages/.*|tests/.*|syncguard/.*)")


def _portable(stack):
    """Only the frames of this project and of libraries, with no path of the recording machine."""
    found = ((_WITHIN_A_PACKAGE.fullmatch(each.file), each) for each in stack)
    return [(f"/{match[1]}", each.line, each.function) for match, each in found if match]


def save(path, recording):
    entries = recording.entries
    stacks = sorted({each.stack for each in entries})
    kernels = sorted({each.a for each in entries if each.kind == Kind.KERNEL})
    plain = {
        "entries": [(*each[:-1], base64.b16encode(each.arguments).decode()) for each in entries],
        "stacks": [(k, _portable(recording.stacks[k]), recording.asks_for_poll[k]) for k in stacks],
        "kernels": [(key, *recording.kernels[key]) for key in kernels],
        "memory": recording.memory,
    }
    path.write_bytes(lzma.compress(json.dumps(plain).encode()))


def load(path):
    plain = json.loads(lzma.decompress(path.read_bytes()))
    if memory := plain["memory"]:
        memory = MemoryHistory(*memory[:-1], [MemoryEvent(*each) for each in memory[-1]])
    return Recording(
        [Entry(*each[:-1], arguments=base64.b16decode(each[-1])) for each in plain["entries"]],
        {key: tuple(Frame(*each) for each in stack) for key, stack, _ in plain["stacks"]},
        {key: KernelInfo(name, tuple(map(tuple, spans))) for key, name, spans in plain["kernels"]},
        {key: asks for key, _, asks in plain["stacks"]},
        memory,
    )
