"""The names that a function's bytecode uses."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPS = frozenset(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"))


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    """String constants count too, since they may be given to `getattr`."""
    imports: frozenset[str]
    stored: frozenset[str]
    """The attributes that it assigns to."""


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    found: list[set[str]] = [set() for _ in Names._fields]
    global_names, attributes, imports, stored = found
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            for names, inner in zip(found, names_in(value), strict=True):
                names |= inner
        elif instruction.opname in _GLOBAL_OPS:
            global_names.add(value)
        elif instruction.opname == "IMPORT_NAME":
            imports |= {value, value.partition(".")[0]}
        elif instruction.opcode in dis.hasname or (
            instruction.opcode in dis.hasconst and isinstance(value, str) and value.isidentifier()
        ):
            attributes.add(value)
            if instruction.opname == "STORE_ATTR":
                stored.add(value)
    if "globals" in global_names:
        global_names |= attributes
    return Names(*map(frozenset, found))
