"""Every snippet in the manual runs, and every link leads somewhere."""

import os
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
from syncguard.reporting.files import read_folder
from tests.processes import forked_python
from tests.variants import each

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
            assert set(words[3:]) <= set(SECTIONS)
        assert all((ROOT / w).exists() for w in words if w.startswith(("scripts/", "examples/")))


@each(
    "page",
    [page for page in PAGES if any(line.startswith("syncguard run") for line in commands(page))],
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


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)
