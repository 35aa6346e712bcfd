import ast
import re
from dataclasses import replace

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

from syncguard import Guard
from syncguard.findings import Frame, Site
from syncguard.report import Report
from syncguard.reporting.console import render_finding, render_summary
from syncguard.reporting.ignore import parse_rule, project_rules, rule_for
from syncguard.reporting.reporter import Reporter
from tests.reporting.samples import (
    ALL,
    HIDING_SYNC,
    LATE,
    LIBRARY_FILE,
    LIBRARY_SYNC,
    OVERTOOK,
    OVERWRITTEN,
    OWN_SYNC,
    RACE,
)


def race_at(file, function="step", line=1, source=""):
    return replace(RACE, sites=(Site("late", file, line, function, source=source),))


def pasted(finding):
    return render_finding(finding).rpartition("  Ignore  ")[2]


def is_silenced(finding, *rules):
    reporter = Reporter(Report(), rules)
    reporter.add_rules(project_rules())
    return reporter.publish([finding], 0, quiet=True) == []


@pytest.mark.parametrize("finding", ALL, ids=lambda finding: finding.kind)
def test_the_printed_rule_silences_its_finding_as_an_option_and_in_toml(finding, tmp_path):
    line = pasted(finding)
    assert not is_silenced(finding)
    assert is_silenced(finding, *ast.literal_eval(line.removeprefix("ignore=")))
    (tmp_path / "pyproject.toml").write_text(f"[tool.syncguard]\n{line}\n")
    assert is_silenced(finding)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(*[st.text(st.sampled_from("a1.*?[]!-: /\\\"'\n\t\x1b\xa0\u202eé😀<>")) for _ in range(2)])
def test_the_printed_rule_works_whatever_the_names_are(file, function):
    finding = race_at(f"/project/{file}", function)
    (rule,) = tomli.loads(pasted(finding))["ignore"]
    assert parse_rule(rule).matches(finding)


def test_glob_characters_in_a_name_silence_only_that_file():
    rule = parse_rule(rule_for(race_at("/project/run[1]*.py")))
    assert rule.matches(race_at("/project/run[1]*.py"))
    assert not rule.matches(race_at("/project/run1_other.py"))


def test_a_rule_survives_edits_and_another_machine(tmp_path):
    package = tmp_path / "models" / "vision"
    package.mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    text = rule_for(race_at(str(package / "net.py")))
    assert text == "stream-race:models/vision/net.py::step"
    rule = parse_rule(text)
    assert rule.matches(race_at("C:\\code\\models\\vision\\net.py", line=500))
    assert not rule.matches(race_at("/code/models/text/net.py"))
    assert not rule.matches(race_at("/code/models/vision/net.py", "other"))


@pytest.mark.parametrize(
    "later", ["/tmp/ipykernel_9/77.py", "<ipython-input-4-0a1b>", "C:\\T\\ipykernel_3\\5.py"]
)
def test_a_rule_for_a_cell_survives_a_new_kernel(later):
    text = rule_for(race_at("/tmp/ipykernel_123/456.py"))
    assert text == "stream-race:<cell>::step"
    assert parse_rule(text).matches(race_at(later))
    assert not parse_rule(text).matches(race_at("/project/train.py"))


@pytest.mark.parametrize(
    ("rule", "finding", "expected"),
    [
        ("stream-race", RACE, True),
        ("hang", RACE, False),
        (" stream-race : distill.py :: training_* ", RACE, True),
        ("stream-race:./distill.py", RACE, True),
        ("stream-race:till.py", RACE, False),
        ("stream-race:*::main", RACE, False),
        ("host-sync:transformers/*", LIBRARY_SYNC, True),
        ("host-sync:transformers/", LIBRARY_SYNC, True),
        ("host-sync:transformers/*", OWN_SYNC, False),
        ("host-sync:lib/*", LIBRARY_SYNC, False),
        ("host-sync:*::training_step", HIDING_SYNC, False),
        ("batch-overwritten:loader.py", OVERWRITTEN, False),
    ],
)
def test_matching(rule, finding, expected):
    assert parse_rule(rule).matches(finding) is expected


def test_a_librarys_sync_below_the_users_line_is_named_after_the_library():
    stack = (Frame(LIBRARY_FILE, 20, "unpad"), Frame(LATE.file, LATE.line, LATE.function))
    finding = replace(LIBRARY_SYNC, sites=(replace(LATE, stack=stack),))
    assert rule_for(finding) == "host-sync:transformers/attention.py::unpad"
    assert is_silenced(finding, rule_for(finding))
    assert not is_silenced(OWN_SYNC, rule_for(finding))
    assert "transformers, reached from distill.py:88" in render_finding(finding)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("host_sync", "Did you mean 'host-sync'"),
        ("", "The kinds are stream-race"),
        ("train.py::step", "is not a kind"),
        ("hang:", "is empty"),
        ("hang::step", "with * for any file"),
        ("hang:train.py::", "is empty"),
        ("hang:train.py:88", "cannot name a line"),
        ("hang:train.py:step", "two colons"),
        (3, "a rule is a string"),
    ],
)
def test_a_bad_rule_names_itself_and_the_way_out(rule, advice):
    with pytest.raises(ValueError, match=re.escape(advice)) as error:
        parse_rule(rule)
    assert repr(rule) in str(error.value)


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("# syncguard: ignore[stream-race]", True),
        ("# noqa  #syncguard:ignore[host-sync, stream-race] known", True),
        ("# syncguard: ignore[host-sync]", False),
    ],
)
def test_a_comment_on_either_line(comment, expected):
    sites = (LATE, replace(OVERTOOK, source=f"y = x + 1  {comment}"))
    assert is_silenced(replace(RACE, sites=sites)) is expected


def test_a_comment_on_the_line_that_calls_a_library(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("model(ids)  # syncguard: ignore[host-sync]\n")
    stack = (Frame(LIBRARY_FILE, 20, "unpad"), Frame(str(script), 1, "step"))
    assert is_silenced(replace(LIBRARY_SYNC, sites=(replace(LIBRARY_SYNC.sites[0], stack=stack),)))


@pytest.mark.parametrize("comment", ["ignore[streamrace]", "ignore"])
def test_a_mistyped_comment_is_pointed_out(comment, capsys):
    assert not is_silenced(race_at("a.py", source=f"y = x  # syncguard: {comment}"))
    assert "silences nothing" in capsys.readouterr().err


def test_ignored_findings_are_counted_and_unused_rules_listed():
    report = Report()
    reporter = Reporter(report, ["host-sync:transformers/*", "hang"])
    assert reporter.publish([LIBRARY_SYNC, OWN_SYNC], 0) == [OWN_SYNC]
    assert report.findings == [OWN_SYNC]
    assert re.search(r"ignored +1 finding\n +unused rules +hang$", render_summary(report))


TABLES = """\
[[tool.syncguard.ignore]]
kind = "host-sync"
where = "transformers/*::unpad"
reason = "the length is needed on the host"

[[tool.syncguard.ignore]]
kind = "hang"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tables_in_the_nearest_pyproject(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text('[tool.syncguard]\nignore = ["stream-race"]')
    (tmp_path / "inner" / "scripts").mkdir(parents=True)
    (tmp_path / "inner" / "pyproject.toml").write_text(TABLES, encoding, newline="\r\n")
    rules = project_rules(tmp_path / "inner" / "scripts")
    assert [rule.text for rule in rules] == ["host-sync:transformers/*::unpad", "hang"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[tool.syncguard]\nignore = ["race"]', "'race' is not a kind"),
        ('[tool.syncguard]\nignore = "hang"', "not a list"),
        ("[tool.syncguard]\nbudget = 0.1", "unknown key 'budget'"),
        ('[[tool.syncguard.ignore]]\nwhere = "a.py"', "needs the string 'kind'"),
        ('[[tool.syncguard.ignore]]\nkind = "hang"\nfile = "a.py"', "nothing else"),
        ("[tool.syncguard\n", "not valid TOML"),
    ],
)
def test_a_bad_pyproject_is_named(tmp_path, text, cause):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(ValueError, match=cause) as error:
        Guard()
    assert "pyproject.toml" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_pyproject_that_is_not_utf_8_is_named(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text(f"# Zoë's\n{TABLES}", encoding)
    with pytest.raises(ValueError, match=r"pyproject\.toml: it is not UTF-8 \(line 1 "):
        Guard()


def test_a_broken_pyproject_with_nothing_for_us_is_left_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project\n# Zoë's", "cp1252")
    assert project_rules() == []
