"""Finds the names that a function's bytecode uses, and the instructions that use them."""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_TYPE_TESTS = ("isinstance", "issubclass")
_SET_OPERATORS = ("|=", "&=", "-=", "^=", "INPLACE_OR", "INPLACE_AND", "INPLACE_SUBTRACT")

CodePlace = tuple[int, int | None]
"""A `CodePlace` is an instruction's offset and its line."""


class Reference(NamedTuple):
    """A `Reference` is one use of a name from outside the function, such as `os.path.join`."""

    scope: str
    """This says where the name's first part is found: "global", "cell" (the closure) or
    "import"."""
    names: tuple[str, ...]
    """These are the parts of the dotted name. For an import, the first is the module's name, with a
    leading dot for each level that a relative import goes up."""
    place: CodePlace
    is_type_test: bool = False
    """This says whether the name is used inside `isinstance` or `issubclass`, where a class is
    taken as not called."""


class Names(NamedTuple):
    """`Names` lists the outside variables and the attributes that a function's bytecode uses."""

    references: tuple[Reference, ...]
    assigned: frozenset[str]
    """These are the globals that the function assigns or deletes."""
    attributes: dict[str, list[CodePlace]]
    """This maps each attribute name that the function uses to the places that use it. Strings count
    too, since `getattr` may get them."""
    stored: frozenset[str]
    """These are the names of the attributes that the function assigns."""
    augmented: dict[str, list[CodePlace]]
    """This maps each variable or attribute that the function updates with `|=`, `&=`, `-=` or `^=`
    to the places of those updates."""


class _Instruction(NamedTuple):
    """An `_Instruction` is the part of a `dis.Instruction` used here, alike in every Python."""

    operation: str
    value: object
    text: str
    place: CodePlace
    stack_effect: int


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Return the outside variables and the attributes that a function's bytecode reads or assigns.

    Functions that are defined inside it are left out.
    """
    instructions = _instructions(code)
    attributes, augmented = defaultdict(list), defaultdict(list)
    assigned: set[str] = set()
    stored: set[str] = set()
    for index, (operation, value, text, place, _) in enumerate(instructions):
        if operation in _GLOBAL_STORES:
            assigned.add(str(value))
        elif operation.endswith(("_ATTR", "_METHOD", "_CONST", "_FROM")):
            if isinstance(value, str) and value.isidentifier():
                attributes[value].append(place)
                stored.update([value] if operation == "STORE_ATTR" else ())
        elif (text if operation == "BINARY_OP" else operation) in (*_SET_OPERATORS, "INPLACE_XOR"):
            targets = (each for each in instructions[index:] if each.operation.startswith("STORE"))
            augmented[str(next(targets).value)].append(place)
    references = _references(code, instructions)
    if "globals" in code.co_names:
        named = ((name, place) for name, places in attributes.items() for place in places)
        references += [Reference("global", (name,), place) for name, place in named]
    return Names(
        tuple(references), frozenset(assigned), dict(attributes), frozenset(stored), dict(augmented)
    )


def _instructions(code: CodeType) -> list[_Instruction]:
    """Return a code object's instructions, without the `EXTENDED_ARG` prefixes.

    An instruction with a prefix takes the prefix's offset, since tracing stops there.
    """
    found, start = [], None
    lines = {at: line for first, stop, line in code.co_lines() for at in range(first, stop, 2)}
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opcode != dis.EXTENDED_ARG:
            effect = dis.stack_effect(each.opcode, each.arg, jump=False)
            place = (start, lines.get(start))
            found.append(_Instruction(each.opname, each.argval, each.argrepr, place, effect))
            start = None
    return found


def _references(code: CodeType, instructions: list[_Instruction]) -> list[Reference]:
    """Return each load of a global, a cell or an import, with the attributes that follow it."""
    found: list[Reference] = []
    imported = _imported_names(instructions)
    depth, test_starts_at, first_in_test = 0, None, 0
    names: tuple[str, ...]
    for index, (operation, value, _, place, effect) in enumerate(instructions):
        if operation in _GLOBAL_LOADS and value in _TYPE_TESTS:
            test_starts_at, first_in_test = depth, len(found)
        depth += effect
        if operation.startswith("CALL") and test_starts_at is not None:
            if depth <= test_starts_at + 1:
                tested = found[first_in_test:]
                found[first_in_test:] = [each._replace(is_type_test=True) for each in tested]
                test_starts_at = None
            first_in_test = len(found)  # a call among the arguments may use the names before it
        if "LOAD_" not in operation or operation.endswith((*_ATTRIBUTE_LOADS, "_CONST", "_ATTR")):
            continue
        # Since Python 3.13, one instruction may load two variables.
        variables = value if isinstance(value, tuple) else (value,)
        for variable in variables:
            if operation in _GLOBAL_LOADS:
                scope, names = "global", (str(variable),)
            elif variable in code.co_freevars:
                scope, names = "cell", (variable,)
            elif variable in imported:
                scope, names = "import", imported[variable]
            else:
                continue
            following = itertools.islice(instructions, index + 1, None)
            chain = itertools.takewhile(lambda each: each.operation in _ATTRIBUTE_LOADS, following)
            names += tuple(str(each.value) for each in chain if variable is variables[-1])
            found.append(Reference(scope, names, place))
    return found


def _imported_names(instructions: list[_Instruction]) -> dict[object, tuple[str, ...]]:
    """Map each variable that an import statement sets to the module and the attributes it gets."""
    found: dict[object, tuple[str, ...]] = {}
    names: tuple[str, ...] = ()
    is_from = False
    for index, (operation, value, *_) in enumerate(instructions):
        if operation == "IMPORT_NAME":
            level, is_from = instructions[index - 2].value, bool(instructions[index - 1].value)
            module = "." * level + str(value) if isinstance(level, int) else str(value)
            names = (module if is_from else module.partition(".")[0],)
        elif operation == "IMPORT_FROM":
            names = (*(names[:1] if is_from else names), str(value))
        elif operation.startswith("STORE") and "IMPORT" in instructions[index - 1].operation:
            found[value[0] if isinstance(value, tuple) else value] = names
    return found
