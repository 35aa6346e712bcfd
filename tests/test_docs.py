"""Every snippet in the manual runs, and every link leads somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

import syncguard
from benchmarks.__main__ import SECTIONS
from lightning_syncguard import SyncGuard
from syncguard.cli import make_parser
from tests.harness import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_runs(page):
    Path("snippets.py").write_text("\n".join(blocks(page, "python")))
    done = python("import runpy; runpy.run_path('snippets.py', run_name='__main__')")
    assert "SyncGuard has failed" not in done.stderr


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


@pages_with("console")
def test_commands_exist_and_take_their_arguments(page):
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert commands
    for command in commands:
        words = [word for word in shlex.split(command, comments=True) if "=" not in word]
        if words[0] == "syncguard":
            assert make_parser().parse_args(words[1:]).command == words[1]
        elif words[:3] == ["python", "-m", "benchmarks"]:
            assert set(words[3:]) <= set(SECTIONS)
        assert all((ROOT / w).exists() for w in words if w.startswith(("scripts/", "examples/")))


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
