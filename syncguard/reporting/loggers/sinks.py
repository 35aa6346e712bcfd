"""How each kind of logger takes scalars and text."""

from __future__ import annotations

import csv
import os
import textwrap
import time

from syncguard.reporting.loggers.base import Sink


class TensorBoardSink(Sink):
    name = "TensorBoard"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._target.add_scalar(tag, value, step)

    def _add_text(self, name: str, text: str, step: int) -> None:
        # The text is read as Markdown. An indented block, unlike a fence, cannot be closed early.
        self._target.add_text(name, textwrap.indent(text, "    "), step)
        self._target.flush()


class LightningSink(Sink):
    """Any logger of Lightning's or Fabric's, through the interface that they all have."""

    def __init__(self, logger: object) -> None:
        super().__init__(lambda logger: logger, logger)
        self.name = type(logger).__name__

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        self._target.log_metrics(values, step)


class LightningMLflowSink(LightningSink):
    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.experiment.log_text(self._target.run_id, text, f"{name}.txt")


class CometSink(LightningSink):
    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.experiment.log_text(text, step=step, metadata={"name": name})


class FabricCSVSink(LightningSink):
    """A file of its own: without a step, Fabric numbers the user's rows by counting them."""

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        path = os.path.join(self._target.experiment.log_dir, "syncguard.csv")
        with open(path, "a", newline="") as file:
            writer = csv.DictWriter(file, ["step", *values])
            if not file.tell():
                writer.writeheader()
            writer.writerow({"step": step, **values})


class MLflowSink(Sink):
    """Its target is a client and a run's id. The plain functions would start a run of their own
    on another thread, or once the user's has ended."""

    name = "MLflow"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        (client, run_id), now = self._target, int(1000 * time.time())
        client.log_batch(run_id, [Metric(tag, value, now, step) for tag, value in values.items()])

    def _add_text(self, name: str, text: str, step: int) -> None:
        client, run_id = self._target
        client.log_text(run_id, text, f"{name}.txt")


class ClearMLSink(Sink):
    name = "ClearML"

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._target.report_scalar(*tag.split("/"), value, step)

    def _add_text(self, name: str, text: str, step: int) -> None:
        self._target.report_text(text, print_console=False)
