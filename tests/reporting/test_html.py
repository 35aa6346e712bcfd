import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from syncguard.findings import Frame, Site
from syncguard.report import Report
from syncguard.reporting import race_diagram
from syncguard.reporting.html import excerpt, render_page
from tests.reporting.samples import (
    ALL,
    EARLY_READ,
    HIDING_SYNC,
    LATE,
    OVERTOOK,
    RACE,
    checked_report,
)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_has_every_finding_and_needs_nothing_else():
    source = render_page(checked_report(ALL))
    page = Page(source)
    assert source.startswith("<!DOCTYPE html>")
    assert all(finding.message in page.text for finding in ALL if not finding.is_advice)
    assert all(site.source in page.text for finding in ALL for site in finding.sites)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "url(" not in source and "@import" not in source


@pytest.mark.parametrize("finding", [RACE, HIDING_SYNC], ids=["race", "hidden race"])
def test_a_race_is_drawn_as_lanes_with_the_missing_wait(finding):
    (drawing,) = re.findall(r"<svg.*?</svg>", render_page(checked_report([finding])), re.DOTALL)
    text = Page(drawing).text
    for label in ("host", "side stream 1", "default stream", ":88", ":93", "missing wait"):
        assert label in text


@pytest.mark.parametrize(
    ("sites", "names"),
    [
        (RACE.sites, ["host", "side stream 1", "default stream"]),
        (EARLY_READ.sites, ["host", "default stream"]),
        ((replace(LATE, lane=""), replace(OVERTOOK, lane="")), ["host", "a stream", "a stream"]),
    ],
)
def test_the_overtaker_ends_before_the_late_operation_starts(sites, names):
    picture = race_diagram.picture(*sites)
    assert [lane.name for lane in picture.lanes] == names
    assert picture.overtaker.x + race_diagram.BOX_WIDTH < picture.late.x
    assert picture.wait_y == (picture.late.y + picture.overtaker.y) / 2


def test_markup_in_any_field_stays_text():
    markup = '"></div></svg></title><img src=x onerror=alert(1)>'
    frames = (Frame(markup, 1, markup),) * 2
    site = Site(markup, markup, 1, markup, frames, markup, "<img>", "<img>")
    keys = {key for finding in ALL for key in finding.evidence} | {markup}
    evidence = dict.fromkeys(keys, markup)
    evidence |= {"threads": {markup: markup}, "replays": [{"name": markup, "value": markup}]}
    changes = {"message": markup, "fix": markup, "loop": markup, "evidence": evidence}
    findings = [replace(finding, sites=(site, site), **changes) for finding in ALL]
    report = checked_report([*findings, replace(RACE, kind=markup)], limits=[markup])
    page = Page(render_page(report))
    assert "img" not in page.tags and "onerror" not in page.attributes
    assert markup in page.text


def test_source_has_its_neighbours_only_while_the_file_is_unchanged(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("def step():\n    a = 1\n    b = 2\n    c = 3\n    d = 4\n")
    site = Site("late", str(script), 4, "step", source="c = 3")
    lines = [(line.number, line.text, line.marked) for line in excerpt(site)]
    assert lines == [
        (2, "a = 1", False),
        (3, "b = 2", False),
        (4, "c = 3", True),
        (5, "d = 4", False),
    ]
    script.write_text("edited = True\n" * 9)
    assert [line.text for line in excerpt(site)] == ["c = 3"]


def test_a_findings_file_cannot_pull_other_files_into_the_page(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("heading\nprivate\n")
    site = Site("late", str(notes), 1, "f", source="heading")
    assert [line.text for line in excerpt(site)] == ["heading"]


def test_a_notebook_gets_the_same_report_with_styles_of_its_own():
    report = checked_report(ALL)
    fragment = report._repr_html_()
    assert fragment.strip() in render_page(report)
    assert not {"html", "head", "body"} & set(Page(fragment).tags)
    (style,) = re.findall(r"<style>(.*)</style>", fragment, re.DOTALL)
    selectors = [s.strip() for group in re.findall(r"([^{}]+)\{", style) for s in group.split(",")]
    assert selectors and all(selector.startswith(".syncguard") for selector in selectors)


def test_an_unchecked_run_does_not_look_clean():
    assert '<section class="sg-clean">' in render_page(checked_report())
    page = render_page(Report(checks=2))
    assert '<section class="sg-unchecked">' in page and "NO CUDA WORK WAS CHECKED" in page
