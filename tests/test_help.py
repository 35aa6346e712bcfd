"""`help()` and `--help` name every argument."""

import dataclasses
import inspect
import pydoc
import re

import pytest

import ignite_syncguard
import lightning_syncguard
import syncguard
import transformers_syncguard
from syncguard import options
from syncguard.cli import main

ADAPTERS = [
    each.SyncGuard for each in (lightning_syncguard, ignite_syncguard, transformers_syncguard)
]
OPTIONS = list(inspect.signature(syncguard.Guard).parameters)


def listed_in(public):
    return set(re.findall(r"^ +\**(\w+): ", inspect.getdoc(public), re.MULTILINE))


@pytest.mark.parametrize(
    "public", [*ADAPTERS, syncguard.Guard, syncguard.check, syncguard.assert_no_races]
)
def test_help_lists_every_option_and_part(public):
    assert listed_in(public) >= {*OPTIONS, *inspect.signature(public).parameters}
    assert all(f'"{part}"' in pydoc.render_doc(public) for part in options.PARTS)


@pytest.mark.parametrize("kind", [*ADAPTERS[1:], syncguard.Guard])
def test_help_lists_the_arguments_of_every_method(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            assert listed_in(method) == {*inspect.signature(method).parameters} - {"self"}, name


@pytest.mark.parametrize("kind", [syncguard.Finding, syncguard.Site, syncguard.Frame])
def test_help_lists_every_field(kind):
    assert listed_in(kind) == {field.name for field in dataclasses.fields(kind)}


def test_run_has_a_flag_for_every_option_that_can_be_typed(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    assert [name for name in OPTIONS if f"--{name.replace('_', '-')}" not in printed] == ["watch"]
    assert "may take (default: 0.01)" in printed
