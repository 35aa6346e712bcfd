"""Reads what the loggers left on disk."""

import contextlib
import csv
import json
import re
import struct
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

_HEADER = struct.Struct("<IHB")
_BLOCK_BYTES = 32768
_WHOLE, _LAST_PIECE = 1, 4


class TensorBoardLog:
    """`scalars` and `texts` map each tag to its (step, value) pairs."""

    def __init__(self, folder):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
        self.scalars = {
            tag: [(event.step, event.value) for event in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
        }
        self.texts = {
            tag.removesuffix("/text_summary"): [
                (event.step, event.tensor_proto.string_val[0].decode())
                for event in events.Tensors(tag)
            ]
            for tag in events.Tags()["tensors"]
        }

    def users_scalars(self):
        return {tag: points for tag, points in self.scalars.items() if not _is_ours(tag)}


def served_by_tensorboard(folder, tag, count):
    """What a real server's page would chart. It drops points where a step comes again.

    The server answers while it is still loading, so this waits for `count` points.
    """
    points = []
    options = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(
                found[0] for line in server.stderr if (found := re.search(r"http://127\S+/", line))
            )
            url = f"{address}data/plugin/scalars/scalars?run=.&tag={tag}"
            for _ in range(100):
                time.sleep(0.3)
                with (
                    contextlib.suppress(HTTPError),
                    build_opener(ProxyHandler({})).open(url) as page,
                ):
                    points = [(step, value) for _, step, value in json.load(page)]
                if len(points) >= count:
                    break
        finally:
            server.kill()  # its handler of SIGTERM raises SystemExit, which can get lost
    return points


class MLflowLog(TensorBoardLog):
    """The one run in a file store. Texts have no steps there."""

    def __init__(self, store):
        from mlflow import MlflowClient

        client = MlflowClient(Path(store).absolute().as_uri())
        (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
        self.scalars = {
            tag: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, tag))
            for tag in run.data.metrics
        }
        self.texts = {
            f"syncguard/{path.stem}": [(None, path.read_text())]
            for path in Path(store).glob("*/*/artifacts/syncguard/*.txt")
        }


def csv_rows(folder, name="metrics.csv"):
    """Without their empty cells."""
    (path,) = Path(folder).rglob(name)
    with path.open(newline="") as file:
        return [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def finish_wandb():
    """Also ends W&B's service: in older releases it writes the file after `finish` has returned."""
    import wandb

    wandb.finish()
    wandb.teardown()


class WandbLog:
    """The history, summary and alerts of the one run under `folder`, after `finish_wandb`."""

    def __init__(self, folder):
        (path,) = {path.resolve() for path in Path(folder).glob("wandb/offline-run-*/*.wandb")}
        self._files = path.parent / "files"
        self.rows, self.alerts, self.summary = [], [], {}
        for record in _records(path.read_bytes()):
            if record.HasField("history"):
                self.rows.append(_values(record.history.item))
            elif record.HasField("alert"):
                self.alerts.append(record.alert)
            elif record.HasField("summary"):
                self.summary |= _values(record.summary.update)

    def users_rows(self):
        """Each row that holds a value of the user's, with its step and without the clock."""
        rows = [
            {
                k: v
                for k, v in row.items()
                if not _is_ours(k) and k not in ("_runtime", "_timestamp")
            }
            for row in self.rows
        ]
        return [row for row in rows if set(row) != {"_step"}]

    def series(self, key):
        return [row[key] for row in self.rows if key in row]

    def last_table(self):
        path = self.series("syncguard/findings_table.path")[-1]
        table = json.loads((self._files / path).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def _is_ours(key):
    return key.startswith("syncguard/")


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """A .wandb file is a LevelDB log: records cut into pieces that never cross a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, pieces = _HEADER.size, b""
    while position + _HEADER.size <= len(data):
        left = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left < _HEADER.size:
            position += left
            continue
        _, length, piece_type = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        pieces += data[position - length : position]
        if piece_type in (_WHOLE, _LAST_PIECE):
            yield Record.FromString(pieces)
            pieces = b""
