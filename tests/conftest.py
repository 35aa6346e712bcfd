import gc
import logging
import os
import signal

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("SYNCGUARD", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))

import pytest
import torch

from syncguard.cuda.availability import why_no_gpu
from syncguard.retry import turns

pytest_plugins = ["tests.gpu_lock"]
SLOW = ("packaging", "notebook", "models", "libraries", "Process", "fallback", "release", "ranks")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection():
    if torch.cuda.is_available():  # a GPU's host has the cores to import twice at once
        from tests import processes

        processes.start_the_server()
    gc.disable()  # collections are a good part of the time that imports take


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def slow_ones_early(items):
    """Spread over the first part of the run, so that no worker is left with one at the end."""
    slow = [item for item in items if any(word in item.nodeid for word in SLOW)]
    quick = [item for item in items if not any(word in item.nodeid for word in SLOW)]
    places = {item: 0.6 * index / len(slow) for index, item in enumerate(slow)}
    places |= {item: index / len(quick) for index, item in enumerate(quick)}
    return sorted(items, key=places.get)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    unwanted = {"full"} if not config.getoption("full") else set()
    unwanted |= set() if torch.cuda.is_available() else {"gpu"}
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = slow_ones_early([item for item in items if item not in left_out])


def pytest_terminal_summary(terminalreporter):
    if reason := why_no_gpu():
        terminalreporter.write_line(f"The GPU tests were left out, since {reason}.")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _no_turn_taken_from_a_crash(request, monkeypatch):
    """On a GPU's host, `syncguard replay` of a harmless step would hold up other tests' retries."""
    if not request.node.get_closest_marker("stalls"):
        monkeypatch.setattr(turns, "NAME", f"{turns.NAME}-{os.getpid()}")


@pytest.fixture(autouse=True)
def _no_process_group_left():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _no_determinism_left():
    """Ignite's DeterministicEngine turns it on for the whole process."""
    yield
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
