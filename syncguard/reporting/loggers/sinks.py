"""Each class here writes scalars and text in the way that one kind of logger takes them."""

from __future__ import annotations

import csv
import os
import textwrap
import time

from syncguard.reporting.loggers.base import Sink


class TensorBoardSink(Sink):
    """A `TensorBoardSink` writes to a `SummaryWriter`."""

    name = "TensorBoard"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._target.add_scalar(tag, value, step)

    def _add_text(self, name: str, text: str, step: int) -> None:
        # The text is read as Markdown. An indented block, unlike a fence, cannot be closed early.
        self._target.add_text(name, textwrap.indent(text, "    "), step)
        self._target.flush()


class LightningSink(Sink):
    """A `LightningSink` writes scalars to any logger of Lightning's or Fabric's."""

    def __init__(self, logger: object) -> None:
        super().__init__(lambda logger: logger, logger)
        self.name = type(logger).__name__

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        self._target.log_metrics(values, step)


class LightningMLflowSink(LightningSink):
    """A `LightningMLflowSink` also stores each text as an artifact of the logger's run."""

    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.experiment.log_text(self._target.run_id, text, f"{name}.txt")


class CometSink(LightningSink):
    """A `CometSink` also logs each text to the logger's experiment."""

    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.experiment.log_text(text, step=step, metadata={"name": name})


class CSVSink(LightningSink):
    """A `CSVSink` writes `syncguard.csv`, beside the `metrics.csv` of a `CSVLogger`.

    That logger numbers a row that has no step by counting its rows, so ours would shift the user's.
    """

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        from fsspec.core import url_to_fs  # Lightning depends on it, since logs may be remote

        files, path = url_to_fs(os.path.join(self._target.experiment.log_dir, "syncguard.csv"))
        is_new = not files.exists(path)
        with files.open(path, "w" if is_new else "a", newline="") as file:
            writer = csv.DictWriter(file, ["step", *values])
            if is_new:
                writer.writeheader()
            writer.writerow({"step": step, **values})


class MLflowSink(Sink):
    """An `MLflowSink` writes through a client to the run of a given id.

    MLflow's plain functions would start a run of their own on another thread, or once the user's
    has ended.
    """

    name = "MLflow"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        (client, run_id), now = self._target, int(1000 * time.time())
        client.log_batch(run_id, [Metric(tag, value, now, step) for tag, value in values.items()])

    def _add_text(self, name: str, text: str, step: int) -> None:
        client, run_id = self._target
        client.log_text(run_id, text, f"{name}.txt")


class ClearMLSink(Sink):
    """A `ClearMLSink` writes to a task's logger. Texts appear in the task's console."""

    name = "ClearML"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._target.report_scalar(*tag.split("/"), value, step)

    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.report_text(text, print_console=False)
