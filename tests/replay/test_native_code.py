"""Native code that the guard does not know never runs in a replay, however the step reaches it."""

import ast
import contextlib
import ctypes
import functools
import importlib.util
import itertools
import re
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest
import torch

import syncguard

STEPS = 3


def build(name, folder, *flags):
    path, source = folder / f"{name}.so", Path(__file__).with_name("native.c")
    names = (f'-DNAME="{name}"', f"-DINIT=PyInit_{name}", f"-I{sysconfig.get_path('include')}")
    subprocess.run(["cc", "-shared", "-fPIC", *names, source, *flags, "-o", path], check=True)
    spec = importlib.util.spec_from_file_location(name, path)
    return sys.modules.setdefault(name, importlib.util.module_from_spec(spec))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build("counting", tmp_path_factory.mktemp("native"))


def a_function(native):
    return lambda: native.enter(0)


def a_call_that_c_makes(native):
    return lambda: list(map(native.enter, [0]))


def a_partial(native):
    return functools.partial(native.enter, 0)


def a_constructor(native):
    return lambda: native.Counter()


def a_subclass(native):
    kind = type("Mine", (native.Counter,), {})
    return lambda: kind()


def a_callable_object(native):
    counter = native.Counter()
    return lambda: counter()


def a_slot_in_a_list(native):
    counters = [native.Counter()]
    return lambda: counters[0][0]


def a_getter_in_an_attribute(native):
    holder = torch.nn.Identity()
    holder.counter = native.Counter()
    return lambda: holder.counter.entered


def a_module_in_an_attribute(native):
    holder = types.SimpleNamespace(library=native)
    return lambda: holder.library.Counter()


def a_class_attribute(native):
    kind = type("Holder", (), {"make": staticmethod(native.Counter)})
    return lambda: kind.make()


def an_import_in_the_step(_):
    def step():
        from counting import Counter

        Counter()

    return step


def a_lookup_by_name(_):
    return lambda: importlib.import_module("counting").Counter()


def ctypes_with_a_new_lookup(native):
    return lambda: ctypes.CDLL(native.__file__).enter_from_ctypes()


def ctypes_with_a_kept_function(native):
    library = ctypes.CDLL(native.__file__)
    library.enter_from_ctypes.restype = ctypes.c_long
    return lambda: library.enter_from_ctypes()


def blocks_that_run_after_the_refusal(native):
    counter, holder = native.Counter(), torch.nn.Identity()
    holder.counter = native.Counter()

    def step():
        try:
            with contextlib.suppress(BaseException):
                holder.counter[0]
            counter[0]
        finally:
            try:
                counter[0]
            finally:
                holder.counter[0]

    return step


def a_compiled_function(native):
    counters = [native.Counter()]
    compiled = torch.compile(lambda values: values.sin() + counters[0][0], backend="eager")
    return lambda: compiled(torch.ones(1))


def an_operator_in_generated_code(native):
    counter = native.Counter()

    @torch.library.custom_op("counting::enter", mutates_args=())
    def enter(values: torch.Tensor) -> torch.Tensor:
        return values + counter[0]

    enter.register_fake(torch.empty_like)
    compiled = torch.compile(lambda values: torch.ops.counting.enter(values))
    return lambda keep=enter: compiled(torch.ones(1))


WAYS = [
    a_function,
    a_call_that_c_makes,
    a_partial,
    a_constructor,
    a_subclass,
    a_callable_object,
    a_slot_in_a_list,
    a_getter_in_an_attribute,
    a_module_in_an_attribute,
    a_class_attribute,
    an_import_in_the_step,
    a_lookup_by_name,
    ctypes_with_a_new_lookup,
    ctypes_with_a_kept_function,
    blocks_that_run_after_the_refusal,
    pytest.param(a_compiled_function, marks=pytest.mark.full),
    pytest.param(an_operator_in_generated_code, marks=pytest.mark.full),
]


def run(step, **options):
    with syncguard.Guard(every_n_steps=1, **options) as guard:
        step = guard.wrap(step)
        for _ in range(STEPS):
            step()
    assert not guard.report._coverage.stood_down
    return guard.report


def suggested(capsys):
    return ast.literal_eval(re.search(r"exclude=(\[.*\])\.", capsys.readouterr().err)[1])


@pytest.mark.parametrize("way", WAYS)
def test_unknown_code_runs_in_real_steps_alone_until_it_is_vouched_for(way, native, capsys):
    step, before = way(native), native.count()
    step()
    each_step = native.count() - before
    report = run(step)
    assert native.count() - before == (1 + STEPS) * each_step > 0
    assert report.checks == 0 and all("(counting" in reason for reason in report.skipped)
    assert suggested(capsys) == ["counting"]
    assert run(step, exclude=["counting"]).checks == STEPS


def test_native_class_that_is_called_inside_a_type_test_is_refused(native):
    report = run(lambda: isinstance(native.Counter()[0], int))
    assert report.checks == 0 and all("(counting" in reason for reason in report.skipped)


def test_native_code_that_the_step_only_names_stops_nothing(native):
    counter, calls = native.Counter(), []

    def step():
        calls.append(isinstance(calls, native.Counter | dict))
        if len(calls) > STEPS:
            native.Counter()
        return None if syncguard.is_replaying() else counter[0]

    before = native.count()
    assert run(step).checks == native.count() - before == STEPS


def test_extension_that_links_torch_is_replayed_but_its_objects_are_not_touched(tmp_path):
    libraries = Path(torch.__file__).with_name("lib")
    native = build("operators", tmp_path, "-Wl,--no-as-needed", f"-L{libraries}", "-lc10")
    library, counter = ctypes.CDLL(native.__file__), native.Counter()
    report = run(lambda: (native.enter(0), native.Counter(), library.enter_from_ctypes()))
    assert report.checks == STEPS
    assert "whose state Python cannot see (counter)" in next(iter(run(lambda: counter[0]).skipped))


def test_one_skip_names_all_that_stands_in_the_way(native, capsys):
    class Model(torch.nn.Module):
        def forward(self):
            return next(self.numbers), [next(each) for each in self.streams], native.enter(0)

    model = Model()
    model.numbers, model.streams = itertools.count(), [itertools.count() for _ in range(3)]
    assert run(model).checks == 0
    exclude = suggested(capsys)
    assert sorted(exclude) == ["counting", "step.numbers", "step.streams[*]"]
    assert run(model, exclude=exclude).checks == STEPS
