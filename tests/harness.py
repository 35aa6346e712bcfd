"""Runs a case through a real Trainer, a real Engine or a plain loop."""

import builtins
import contextlib
import ctypes
import gc
import hashlib
import importlib
import inspect
import logging
import os
import queue
import random
import signal
import sys
import threading

import ignite.handlers
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from lightning_utilities import apply_to_collection

import ignite_syncguard
import lightning_syncguard
import syncguard
from syncguard.base import torch_private
from syncguard.base.process import own_work
from syncguard.cuda import driver, kernel_overrides
from syncguard.detectors.crashes.detector import CrashDetector
from tests.cases.base import Loader

sys.modules["mpi4py"] = None  # where it is installed, each Trainer would start MPI to look at it

# Before 0.5, Ignite kept its loggers and its progress bar in `contrib`.
ignite_handlers = importlib.import_module(
    "ignite.handlers" if hasattr(ignite.handlers, "ProgressBar") else "ignite.contrib.handlers"
)
FRAMEWORKS = ("lightning", "ignite")
GUARDS = {
    "lightning": lightning_syncguard.SyncGuard,
    "ignite": ignite_syncguard.SyncGuard,
    "plain": syncguard.Guard,
}
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def optimizer_for(case):
    return torch.optim.AdamW(case.parameters(), lr=1e-4)


class Module(pl.LightningModule):
    def __init__(self, case, ends_with_item=False):
        super().__init__()
        self.case, self.ends_with_item = case, ends_with_item

    def training_step(self, batch, batch_idx):
        return self.case(batch)

    def validation_step(self, batch, batch_idx):
        loss = self.case(batch)
        return loss.item() if self.ends_with_item else loss

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        loss = optimizer.step(closure=closure)
        if self.ends_with_item:
            loss.item()

    def configure_optimizers(self):
        return optimizer_for(self.case)


def step_for(case, train=True, ends_with_item=False):
    case.to(case.device)
    optimizer = optimizer_for(case) if train else None

    def step(batch):
        batch = apply_to_collection(batch, torch.Tensor, lambda tensor: tensor.to(case.device))
        with torch.set_grad_enabled(train):
            loss = case(batch)
        if train:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item() if ends_with_item else loss.detach()

    return step


def run(framework, case, guard, *, train=True, steps=24, ends_with_item=False, loader=None):
    """`guard` may be None. Returns its report."""
    loader = Loader(case, steps) if loader is None else loader
    if framework == "lightning":
        callbacks = [guard] if guard else []
        trainer = pl.Trainer(
            accelerator=case.device, devices=1, max_epochs=1, callbacks=callbacks, **QUIET
        )
        module = Module(case, ends_with_item)
        trainer.fit(module, loader) if train else trainer.validate(module, loader, verbose=False)
    elif framework == "ignite":
        step = step_for(case, train, ends_with_item)
        engine = Engine(lambda engine, batch: step(batch))
        if guard:
            guard.attach(engine)
        engine.run(loader)
    else:
        step = step_for(case, train, ends_with_item)
        with guard or torch.enable_grad():
            step = guard.wrap(step) if guard else step
            for batch in loader:
                step(batch)
    return guard.report if guard else None


def guarded(framework, case, *, train=True, steps=24, ends_with_item=False, loader=None, **options):
    guard = GUARDS[framework](**{"every_n_steps": 4, **options})
    arguments = {"train": train, "steps": steps, "ends_with_item": ends_with_item}
    report = run(framework, case, guard, loader=loader, **arguments)
    assert not report._coverage.stood_down
    return report


def until_found(framework, case, stops, train=True):
    """Repeated runs end at their finding, to save time."""
    guard = GUARDS[framework](every_n_steps=4, on_finding="raise" if stops else "warn")
    with contextlib.suppress(syncguard.SyncGuardError):
        run(framework, case, guard, train=train)
    assert not guard.report._coverage.stood_down
    return guard.report


def runs_ahead_of_the_gpu(case, after):
    """Whether three unchecked steps are queued while the GPU is still held up."""
    batch = tuple(each.cuda() for each in case.host_batch(0))
    with syncguard.Guard(every_n_steps=1000) as guard:
        step = guard.wrap(step_for(case))
        for _ in range(after):
            step(batch)
        driver.delay(torch.cuda.current_stream().cuda_stream, 2)
        backlog = torch.cuda.current_stream().record_event()
        for _ in range(3):
            step(batch)
        return not backlog.query()


@own_work
def signal_from_outside(number):
    """Unseen by the guard, which gives a replay up before `os.kill`."""
    ctypes.CDLL(None).kill(os.getpid(), int(number))


def crash_recorder(guard):
    return guard._monitor._boundary.enabled(CrashDetector)[0].recorder


def bugs(report):
    return [finding for finding in report.findings if not finding.is_advice]


def assert_silent(report):
    assert not bugs(report), report
    assert report.checks >= 3, report.skipped


def marked_lines(kind):
    lines, first = inspect.getsourcelines(kind)
    file = inspect.getsourcefile(kind)
    return {
        (file, first + i) for i, line in enumerate(lines) if line.rstrip().endswith("# culprit")
    }


def lines_of(finding):
    return {(each.file, each.line) for site in finding.sites for each in (site, *site.stack)}


def digest(value):
    """Equal for values that are equal to the last bit."""

    def plain(item):
        if isinstance(item, torch.Tensor):
            item = item.detach().cpu()
            item = item.to_dense() if item.is_sparse else item
            raw = item.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            return str(item.dtype), tuple(item.shape), raw
        if isinstance(item, np.ndarray):
            return item.tobytes()
        if isinstance(item, dict):
            return [(str(key), plain(each)) for key, each in item.items()]
        return [plain(each) for each in item] if isinstance(item, list | tuple) else repr(item)

    return hashlib.sha256(repr(plain(value)).encode()).hexdigest()


def generator_states():
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), on_gpu, random.getstate(), np.random.get_state()


@contextlib.contextmanager
def thread_using_the_gpu():
    """It allocates, launches and waits on a stream of its own, all the time."""

    def launch():
        with torch.cuda.stream(torch.cuda.Stream()):
            values, rows = torch.ones(64, 64, device="cuda"), torch.arange(64, device="cuda")
            while not stop.wait(0.001):
                (values[rows] @ values).sum().item()

    stop, thread = threading.Event(), threading.Thread(target=launch, daemon=True)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


DEVICES = ("cpu", pytest.param("cuda", marks=pytest.mark.gpu))


def patchable():
    """Everything that the guard replaces for a while, to compare before and after."""
    owners = (
        sys,
        builtins,
        os,
        torch,
        queue.Queue,
        logging.Logger,
        torch.autograd,
        torch._C,
        torch.cuda.Event,
        torch.cuda.Stream,
        torch.autograd.profiler,
        torch.cuda.memory,
        torch_private.LOADER_ASKS[0],
    )
    skipped = ("last_", "__warningregistry__")
    attributes = [
        (name, id(value))
        for owner in owners
        for name, value in vars(owner).items()
        if (callable(value) or name in ("stdout", "stderr")) and not name.startswith(skipped)
    ]
    overridden = [key for key, handlers in kernel_overrides._handlers.items() if handlers]
    threads = [each.name for each in threading.enumerate() if each.name == "syncguard"]
    handlers = signal.getsignal(signal.SIGINT), sys.gettrace(), sys.getprofile(), gc.isenabled()
    on_abort = (ctypes.c_void_p * 32)()  # a sigaction, which begins with the handler
    ctypes.CDLL(None).sigaction(int(signal.SIGABRT), None, on_abort)
    return attributes, overridden, threads, handlers, on_abort[0], syncguard.is_replaying()
