"""How the planted cases are run, and what their findings must say."""

import linecache
import re

import pytest
import torch

from tests.cases import more_races, races
from tests.harness import DEVICES, FRAMEWORKS, bugs, lines_of, marked_lines
from tests.variants import each

SMALL, LARGE = 256, 16384
# The marked line calls a custom or compiled operator, and the site is that operator's own line.
OVERTAKEN_IN_AN_OPERATOR = (races.RaceInsideOperator, more_races.RaceIntoCompiledCode)
each_framework = each("framework", FRAMEWORKS)
quick_under_lightning = each("framework", FRAMEWORKS, quick=["lightning"])
quick_under_ignite = each("framework", FRAMEWORKS, quick=["ignite"])
quick_on_the_cpu = each("device", DEVICES, quick=DEVICES[:1])
quick_on_the_gpu = each("device", DEVICES, quick=DEVICES[1:])


def marked_roles(kind):
    """By file and line, for the lines that end like `# late  # culprit`."""
    return {
        place: match[1]
        for place in marked_lines(kind)
        if (match := re.search(r"# (\w+)  # culprit$", linecache.getline(*place)))
    }


def assert_roles(kind, findings):
    """Each marked line belongs to a site with its role, and to no site with another."""
    sites = [site for finding in findings for site in finding.sites]
    for place, role in marked_roles(kind).items():
        own = [site for site in sites if (site.file, site.line) == place]
        below = [site for site in sites if place in {(each.file, each.line) for each in site.stack}]
        assert {site.role for site in own + below} == {role}, (place, sites)
        assert own or (role == "overtook" and kind in OVERTAKEN_IN_AN_OPERATOR), (place, sites)


def assert_found(kind, report, located):
    found = [finding for finding in report.findings if finding.kind == kind.kind]
    assert found, report
    assert len(bugs(report)) == len(found), report
    if located:
        assert len(found) == 1, report
        assert marked_lines(kind) <= lines_of(found[0]), report
        assert_roles(kind, found)
    return found[0]


HAS_FLIGHT_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
needs_flight_recorder = pytest.mark.skipif(
    not HAS_FLIGHT_RECORDER,
    reason="this torch has no Flight Recorder for gloo",
)
