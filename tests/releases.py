"""Loads a library as it was released, before or after a fix. Use it in a new process."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import types
import zipfile
from pathlib import Path


def _unpacked(name, version):
    """SYNCGUARD_TEST_RELEASES may name a folder that has the wheels, for use with no network."""
    folder = Path(os.environ.get("SYNCGUARD_TEST_RELEASES") or tempfile.mkdtemp(dir="."))
    if not any(folder.glob(f"{name}-{version}*")):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        command = [sys.executable, "-m", "pip", "download", *options, f"{name}=={version}"]
        subprocess.run(command, check=True)
    site = Path(tempfile.mkdtemp(dir="."), "site-packages").resolve()
    with zipfile.ZipFile(next(folder.glob(f"{name}-{version}*"))) as wheel:
        wheel.extractall(site)
    return site


def use(name, version):
    assert name not in sys.modules
    sys.path.insert(0, str(_unpacked(name, version)))


def one_module(name, version, file, stand_ins):
    """For a release that no longer imports as a whole. `stand_ins` are the modules it asks for."""
    spec = importlib.util.spec_from_file_location(
        f"released_{name}", _unpacked(name, version) / name / file
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    hidden = {each: sys.modules.pop(each) for each in stand_ins if each in sys.modules}
    sys.modules.update({each: types.SimpleNamespace(**names) for each, names in stand_ins.items()})
    spec.loader.exec_module(module)
    for each in stand_ins:
        del sys.modules[each]
    sys.modules.update(hidden)
    return module
