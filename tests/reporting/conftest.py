import os

import pytest


@pytest.fixture(autouse=True)
def outside_the_project(tmp_path, monkeypatch):
    """Keeps the repository's own pyproject.toml, and its folder, out of these tests."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def offline_wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    settings |= {name: str(home) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        import wandb

        yield wandb
        wandb.teardown()
