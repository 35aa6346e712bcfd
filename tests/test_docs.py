"""Every snippet in the manual runs, and every link leads somewhere."""

import ast
import inspect
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

import syncguard
from benchmarks.__main__ import make_parser as make_benchmark_parser
from lightning_syncguard import SyncGuard
from syncguard.cli import make_parser
from syncguard.findings import KINDS
from syncguard.options import PARTS
from syncguard.reporting.files import read_folder
from tests.manual import ROOT, assert_as_shown, blocks, shown_findings
from tests.processes import forked_python
from tests.variants import each

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language) and page != TUTORIAL]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_runs(page):
    Path("snippets.py").write_text("\n".join(blocks(page, "python")))
    done = forked_python("snippets.py")
    assert done.returncode == 0 and "SyncGuard has failed" not in done.stderr, done.stderr


@pages_with("toml")
def test_toml_gives_rules(page):
    for block in blocks(page, "toml"):
        Path("pyproject.toml").write_text(block)
        assert syncguard.Guard().report._coverage.unused_rules


@pages_with("yaml")
def test_yaml_configures_the_callback(page, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    for block in blocks(page, "yaml"):
        Path("config.yaml").write_text(block)
        trainer = LightningCLI(BoringModel, run=False, args=["--config", "config.yaml"]).trainer
        assert any(isinstance(each, SyncGuard) for each in trainer.callbacks)


def commands(page):
    return re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)


@pages_with("console")
def test_commands_exist_and_take_their_arguments(page):
    assert commands(page)
    for command in commands(page):
        words = [word for word in shlex.split(command, comments=True) if "=" not in word]
        if words[0] == "syncguard":
            assert make_parser().parse_args(words[1:]).command == words[1]
        elif words[:3] == ["python", "-m", "benchmarks"]:
            make_benchmark_parser().parse_args(words[3:])
        assert all((ROOT / w).exists() for w in words if w.startswith(("scripts/", "examples/")))


@each(
    "page",
    [page for page in PAGES if page != TUTORIAL and "syncguard run" in "".join(commands(page))],
    quick=PAGES[:1],
)
def test_run_guards_a_script(page):
    Path("train.py").write_text(
        "import torch\nfor batch in torch.utils.data.DataLoader(range(5)):\n    print(batch)\n"
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in (line for line in commands(page) if line.startswith("syncguard ")):
        words = shlex.split(command, comments=True)
        done = forked_python("-m", *words, PATH=path)
        if "run" in words:
            report = read_folder("guard" if "--dirpath" in words else "syncguard_logs")
            assert done.returncode == 0 and report._coverage.iterations, done.stderr
        else:
            assert done.returncode == 3 and Path("report.html").exists(), done.stderr


@each("start", ["entry point", "command"], quick=["entry point"])
def test_tutorial_goes_from_its_wrong_loss_to_the_fix(start):
    """The command starts Python cold. The entry point that it turns on gives the same guard."""
    (program,), (diff,) = blocks(TUTORIAL, "python"), blocks(TUTORIAL, "diff")
    (command,) = commands(TUTORIAL)
    old, new = (line[1:] for line in diff.splitlines())
    arguments = ["-m", *command.split()] if start == "command" else ["train.py"]
    runs = []
    for text in (program, program.replace(old, new)):
        Path("train.py").write_text(text)
        runs.append(forked_python(*arguments, SYNCGUARD="on" if len(arguments) == 1 else ""))
    broken, fixed = runs
    assert_as_shown("batch-overwritten", broken.stderr)
    assert "batch-overwritten" not in fixed.stderr and "NO CUDA WORK WAS CHECKED" in fixed.stderr
    losses = [re.search(r"last loss: \S+", run.stdout)[0] for run in runs]
    assert losses == re.findall(r"`(last loss: \S+)`", TUTORIAL.read_text())


def test_shown_lines_are_those_of_the_examples_and_the_demo():
    files = {
        p.name: p for name in ("examples", "syncguard/demo") for p in (ROOT / name).glob("*.py")
    }
    sites = re.findall(r"(\w+\.py):(\d+) in .*\n +(.*)", "".join(shown_findings(PAGES)))
    sites = [site for site in sites if site[0] in files]
    assert sites
    for name, number, source in sites:
        assert files[name].read_text().splitlines()[int(number) - 1].strip() == source, name
    (step,) = blocks(TUTORIAL, "py")
    assert textwrap.indent(step, 8 * " ") in files["programs.py"].read_text()


def test_reference_has_each_kind_option_and_part():
    assert anchors(ROOT / "docs" / "findings.md") == {"findings", *KINDS}
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` ", (ROOT / "docs" / "options.md").read_text(), re.M)
    parameters = inspect.signature(syncguard.Guard).parameters
    assert {name: ast.literal_eval(default) for name, default in rows} == {
        name: parameter.default for name, parameter in parameters.items()
    }
    production = (ROOT / "docs" / "production.md").read_text()
    assert all(f'`"{part}"`' in production for part in PARTS)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)
