"""When a race that a recording proves is reported, and which of its findings."""

from types import SimpleNamespace

import pytest

from syncguard.detectors.recordings.verdicts import Verdict, Verdicts
from syncguard.findings import Finding, Site

WRITE, UPLOAD = 10, 11


def reported(proofs, check_every):
    """`proofs` has, by step, the line of a host write and whether only the upload showed it."""
    loop = SimpleNamespace(schedule=SimpleNamespace(steps=0), checks=0, has_race=False)
    verdicts, released = Verdicts(), []
    for step in range(1, 25):
        loop.schedule.steps, loop.checks = step, step // check_every
        released += verdicts.release()
        if step in proofs:
            line, lacks_line = proofs[step]
            sites = (Site("uploaded", "a.py", UPLOAD, "f"), Site("written", "a.py", line, "f"))
            finding = Finding(kind="early-host-write", message="", fix="", sites=sites)
            verdicts.hold(Verdict(finding, SimpleNamespace(loop=loop), True, lacks_line))
        released += verdicts.release()
    return [(each.finding.sites[1].line, each.lacks_line) for each in released]


@pytest.mark.parametrize("check_every", [2, 4, 5, 100])
@pytest.mark.parametrize("first", [2, 3, 4])
@pytest.mark.parametrize("later", [1, 2])
@pytest.mark.parametrize("line", [WRITE, UPLOAD])
def test_write_is_reported_once_with_its_line(line, later, first, check_every):
    proofs = {first: (UPLOAD, True), first + later: (line, False)}
    assert reported(proofs, check_every) == [(line, False)]


@pytest.mark.parametrize("check_every", [2, 4, 100])
def test_write_whose_line_never_shows_is_still_reported(check_every):
    assert reported({3: (UPLOAD, True)}, check_every) == [(UPLOAD, True)]
