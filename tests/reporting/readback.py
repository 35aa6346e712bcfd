"""Reads what TensorBoard and an offline W&B run left on disk."""

import json
import struct
from pathlib import Path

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


class WandbLog:
    """The history rows, summary fields and alerts of the one finished run under `folder`."""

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
