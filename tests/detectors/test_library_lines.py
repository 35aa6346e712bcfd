"""Sites and fixes for stacks that run through an installed library."""

import importlib
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch

from syncguard.base import stacks
from syncguard.detectors.host_syncs.messages import sync_finding
from syncguard.detectors.races.blame import Blame, stream_variable
from syncguard.detectors.races.builder import LocatedRace, RaceSide
from syncguard.findings import Frame
from syncguard.replay.plan import Launch, Trace, Wait, Work
from syncguard.reporting import console, html, json_format
from syncguard.reporting.ignore import parse_rule, rule_for
from syncguard.reporting.loggers.weights_and_biases import _table_row
from tests.reporting.samples import checked_report, store

LIBRARY = """
    from contextlib import nullcontext
    from types import SimpleNamespace

    cuda = SimpleNamespace(stream=nullcontext)

    def update(launch):
        return launch()

    def prefetch(launch, own=None):
        with cuda.stream(own):
            return launch()

    def download(launch):
        options = {}
        options["non_blocking"] = True
        return launch(**options)
"""


@pytest.fixture
def library(monkeypatch):
    home = Path("site-packages").resolve()
    for name, text in {
        "caches/__init__.py": textwrap.dedent(LIBRARY),
        "caches-1.2.dist-info/METADATA": "Name: caches\nVersion: 1.2\n",
    }.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    monkeypatch.syspath_prepend(home)
    yield importlib.import_module("caches")
    del sys.modules["caches"]


def site(call, lane="default stream"):
    return stacks.site_of("late", call(lambda **_: stacks.capture()[1:]), lane=lane)


def race(sites):
    sides = (RaceSide(e.stack, e.lane, e.lane, stream_variable(e.stack)) for e in sites)
    return LocatedRace("stream-race", *sides).finding({})


def test_race_inside_a_library_names_its_lines_in_every_output(library):
    finding = race((site(library.update), site(library.prefetch, "side stream 1")))
    assert "This fix is for caches 1.2 to make" in finding.fix
    assert finding.fix.endswith(
        "Between __init__.py:8 and __init__.py:12:\nown.wait_stream(torch.cuda.default_stream())"
    )
    stored = json_format.from_record(json_format.to_record(finding))
    assert stored == finding
    page = html.render_page(checked_report([stored]))
    for text in (console.render_finding(stored), page, _table_row(stored)[4]):
        assert "caches/__init__.py:12 in prefetch [caches 1.2]" in text
        assert "test_library_lines.py" in text
    assert rule_for(finding) == "stream-race:caches/__init__.py::update"
    assert parse_rule(rule_for(finding)).matches(finding)


def test_library_that_runs_on_the_users_stream_is_not_blamed(library):
    with library.cuda.stream(sys):
        late = stacks.site_of("late", library.update(stacks.capture), lane="side stream 1")
    finding = race((site(library.update), late))
    assert late.library.release == "caches 1.2"
    assert finding.fix.startswith("Between test_library_lines.py:")
    assert "test_library_lines.py" in rule_for(finding)


def test_copy_is_the_fault_of_whoever_asked_not_to_block(library):
    read = site(library.update, "host")
    assert Blame.of("early-host-read", (site(library.download), read)).is_certain
    assert Blame.of("early-host-read", (site(library.update), read)).library is None


def test_torchs_own_layers_are_not_shown():
    stack = (Frame(torch.nn.modules.linear.__file__, 134, "forward"), Frame(__file__, 1, "step"))
    assert stacks.site_of("late", stack).library is None


def test_librarys_hook_in_the_backward_pass_is_shown_below_the_forward_line(library):
    hook, forward = Frame(library.__file__, 8, "update"), Frame(__file__, 3, "forward")
    engine = Frame(torch.autograd.graph.__file__, 1, "_engine_run_backward")
    launches = [
        Launch(0, Work.KERNEL, True, stack=(forward,), next_node=5),
        Launch(1, Work.KERNEL, True, stack=(hook, engine), node=("MmBackward0", 4)),
    ]
    found = stacks.site_of("late", *Trace(launches).origin(launches[1]))
    assert (found.line, found.library.line, found.operation) == (3, 8, "MmBackward0")


def syncs(library, seconds):
    sites = [site(library.update, "host"), site(library.prefetch, "host")]
    return [sync_finding([(each, Wait(0, seconds, stack=each.stack))], 1.0) for each in sites]


def test_each_sync_of_a_library_has_its_line_and_its_rule_and_loops_are_apart(library):
    found = syncs(library, 0.1)
    report = store(None, [*found, replace(found[0], loop="validate")]).report
    assert "2 per train step at 2 sites; 1 per validate step at 1 site" in str(report)
    assert "caches/__init__.py:8" in str(report) and "caches/__init__.py:12" in str(report)
    assert not store(None, found, ignore=[rule_for(each) for each in found]).report.findings


@pytest.mark.parametrize(
    ("module", "library", "fix"),
    [
        (None, "", "Keep the tensor, detached, and read it only when you log."),
        (torch.amp.grad_scaler, "torch", ""),
        (torch.nn.modules.transformer, "", "Call it less often, if you can."),
    ],
)
def test_sync_gets_advice_only_for_code_that_its_user_can_change(module, library, fix):
    stack = (*([Frame(module.__file__, 1, "step")] if module else []), Frame(__file__, 3, "train"))
    wait = Wait(0, 0.1, operation="_local_scalar_dense", stack=stack)
    finding = sync_finding([(stacks.site_of("waits", stack), wait)], 1.0)
    assert (finding.evidence["library"], finding.fix) == (library, fix)


@pytest.mark.parametrize(("seconds", "is_printed"), [(0.02, False), (0.03, True)])
def test_syncs_are_printed_only_if_they_take_over_a_twentieth(library, capsys, seconds, is_printed):
    reporter = store(None)
    reporter.publish(syncs(library, seconds), 0)
    assert ("host-sync" in capsys.readouterr().err) == is_printed
    assert "2 per train step" in console.render_summary(reporter.report)


def test_error_inside_a_cython_extension_is_put_on_the_line_that_called_it():
    with pytest.raises(ValueError) as raised:
        numpy.random.RandomState(0).choice(-1)
    stack = stacks.of_error(raised.value)
    assert stack[0].file.endswith(".pyx")
    assert stacks.site_of("failed", stack).source.startswith("numpy.random.RandomState")
