"""Parametrizes a test so that the quick suite has each behaviour once, and `--full` has all."""

import itertools

import pytest

_Param = type(pytest.param())


def _param(value):
    """A case that can fault the GPU says so itself, and so gets its mark in every test."""
    if isinstance(value, _Param):
        return value
    marks = [pytest.mark.stalls] if getattr(value, "can_fault", False) else []
    return pytest.param(value, marks=marks)


def full(*values):
    """One set of a test's arguments, for `--full` only."""
    inner = _param(values[0]) if len(values) == 1 else pytest.param(*values)
    return pytest.param(*inner.values, marks=[*inner.marks, pytest.mark.full], id=inner.id)


def each_case(cases, quick=None):
    """Gives a test each case as `kind`. The quick suite has all, or those in `quick`."""
    return each("kind", cases, quick)


def each(name, values, quick=None):
    chosen = [_param(one) if quick is None or one in quick else full(one) for one in values]
    return pytest.mark.parametrize(name, chosen)


def each_device_of(name, values, quick_on_the_gpu, full_on_the_cpu=()):
    """Gives a test each value on each `device`. The quick suite has only some on the GPU."""
    on_the_gpu = [pytest.param(value, "cuda", marks=pytest.mark.gpu) for value in values]
    chosen = [one if one.values[0] in quick_on_the_gpu else full(one) for one in on_the_gpu]
    on_the_cpu = [full(one, "cpu") if one in full_on_the_cpu else (one, "cpu") for one in values]
    return pytest.mark.parametrize([name, "device"], [*on_the_cpu, *chosen])


def crossed(**axes):
    """Gives a test every combination. The quick suite has each value of each axis at least once."""
    columns = [[_param(value) for value in values] for values in axes.values()]
    rounds = range(max(map(len, columns)))
    quick = {tuple(turn % len(column) for column in columns) for turn in rounds}
    combinations = []
    for indices in itertools.product(*(range(len(column)) for column in columns)):
        parts = [column[index] for column, index in zip(columns, indices, strict=True)]
        marks = [mark for part in parts for mark in part.marks]
        marks += [] if indices in quick else [pytest.mark.full]
        combinations.append(pytest.param(*(part.values[0] for part in parts), marks=marks))
    return pytest.mark.parametrize(list(axes), combinations)
