"""The package as a user gets it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from syncguard import __version__
from syncguard.base.stacks import PACKAGES
from syncguard.cli import main
from syncguard.cuda import availability
from tests.expectations import quick_on_the_gpu
from tests.harness import DEVICES
from tests.processes import python
from tests.variants import full

ROOT = Path(__file__).parents[1]
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "-q",
    "--no-deps",
    "--no-build-isolation",
    "--no-index",
]


def test_core_imports_no_framework_and_no_logger():
    code = """
        import sys
        for name in ("syncguard.cli", "ignite_syncguard"):
            __import__(name)
            print([name for name in {} if name in sys.modules])
    """
    heavy = ("lightning", "pytorch_lightning", "ignite", "wandb", "tensorboard")
    core, adapter = python(code.format(heavy), cold=True).stdout.splitlines()
    assert core == "[]" and "ignite" in adapter


@pytest.mark.parametrize(
    ("extra", "missing"),
    [
        ("lightning", ["lightning", "pytorch_lightning"]),
        ("ignite", ["ignite"]),
        ("transformers", ["accelerate"]),
    ],
)
def test_missing_extra_gives_the_install_command(extra, missing):
    code = f"""
        import sys
        sys.modules.update({{n: None for n in sys.modules if n.partition(".")[0] in {missing}}})
        sys.modules.update(dict.fromkeys({missing}))
        for name in [name for name in sys.modules if name.startswith("{extra}_syncguard")]:
            del sys.modules[name]
        try:
            from {extra}_syncguard import SyncGuard
        except ImportError as error:
            print(error)
    """
    assert f"pip install 'syncguard[{extra}]'" in python(code).stdout


def test_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"syncguard {__version__}\n"


def copy_of_the_project(folder):
    for name in PACKAGES:
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def from_a_wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    return next(source.glob("dist/*.whl"))


def from_a_git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "test"]):
        subprocess.run(["git", *identity, *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("built", [from_a_wheel, full(from_a_git_url)])
def test_installed_demo_finds_its_bug(built, device, tmp_path):
    site = tmp_path / "site-packages"
    subprocess.run(
        [*PIP, "--target", site, built(copy_of_the_project(tmp_path / "src"))], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}

    def syncguard(*args):
        command = [sys.executable, site / "bin" / "syncguard", *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert (site / f"syncguard-{__version__}.dist-info").is_dir()
    demo = syncguard("demo")
    assert demo.returncode == 0, demo
    assert "2 in the broken program, 0 in the fixed one" in demo.stdout
    assert ("stream races are left out" in demo.stdout) == (device == "cpu")
    assert ("in on_train_batch_end" in demo.stderr) == (device == "cuda")
    assert list(site.glob("syncguard/cuda/_recorder.*.so"))
    assert syncguard("report", "syncguard_logs/demo/broken", "--html", "page.html").returncode == 1
    assert str(site) in Path("syncguard_logs/demo/broken/findings-rank0.jsonl").read_text()
    assert "syncguard/demo/" in Path("page.html").read_text()
    assert main(["report", "syncguard_logs/demo/fixed"]) == (3 if device == "cpu" else 0)
    assert main(["report", "syncguard_logs/demo"]) == 2
    Path("train.py").write_text(
        "from ignite.engine import Engine\n"
        "Engine(lambda engine, batch: batch).run(range(3))\n"
        "raise SystemExit(7)\n"
    )
    guarded = syncguard("run", "train.py")
    assert guarded.returncode == 7 and "3 iterations" in guarded.stderr, guarded


@quick_on_the_gpu
def test_install_with_no_compiler_still_replays(device, tmp_path):
    site, source = tmp_path / "site-packages", copy_of_the_project(tmp_path / "src")
    subprocess.run([*PIP, "--target", site, source], env=os.environ | {"CC": "none"}, check=True)
    assert not list(site.rglob("*.so"))
    code = """
        import sys
        sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each)]
        from syncguard.cli import main
        main(["demo"])
    """
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    demo = python(code, cold=True, PYTHONPATH=str(site), **hidden)
    found = 2 if device == "cpu" else 1  # only a recording sees the race in the callback
    assert f"{found} in the broken program, 0 in the fixed one" in demo.stdout
    assert ("the recorder was not built" in demo.stderr) == (device == "cuda")


@pytest.mark.parametrize(
    ("built_for", "driver", "reason"),
    [
        ("13.0", None, "there is no GPU"),
        (None, None, "there is no GPU"),
        ("12.8", (12, 2), "there is no GPU"),
        (None, (12, 2), "this build of torch has no CUDA"),
        ("13.0", (12, 2), "driver is too old for this torch (it supports CUDA 12.2, and torch was"),
    ],
)
def test_old_driver_is_told_from_a_missing_gpu(built_for, driver, reason):
    assert reason in availability.reason(built_for, driver)


def test_install_leaves_this_torch_alone(tmp_path):
    """`.ci/run` also runs this beside the oldest torch."""
    wanted = f"{copy_of_the_project(tmp_path / 'src')}[lightning,ignite,transformers]"
    options = ["--dry-run", "--report", "plan.json", "--no-build-isolation", "--no-index", "-q"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wanted], check=True)
    plan = json.loads(Path("plan.json").read_text())["install"]
    assert [each["metadata"]["name"] for each in plan] == ["syncguard"]
