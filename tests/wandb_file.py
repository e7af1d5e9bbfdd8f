"""Reading an offline W&B run back from its `.wandb` files, for which W&B has no public reader."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

HEADER, BLOCK = 7, 32 * 1024
WHOLE, LAST = 1, 4


def records(path):
    """A header, then blocks of chunks. A record is one whole chunk, or several ending in a last."""
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (room := BLOCK - position % BLOCK) < HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        pending += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    """All that one start of a job logged."""

    def __init__(self, path):
        self.folder = path.parent
        self.history, self.summary, self.config, self.artifacts, self.axes = [], {}, {}, [], {}
        self.alerts = []
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    self.info = record.run
                    self.config |= _values(record.run.config.update)
                case "config":
                    self.config |= _values(record.config.update)
                case "history":
                    self.history.append({"_step": record.history.step.num, **_values(record.history.item)})
                case "summary":
                    self.summary |= _values(record.summary.update)
                case "metric":
                    self.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
                case "artifact":
                    self.artifacts.append(record.artifact)
                case "alert":
                    self.alerts.append(record.alert)
                case "exit":
                    self.exit_code = record.exit.exit_code

    def logged(self):
        """Every key. A table is stored as several, such as `x_table.path`."""
        return {key.partition(".")[0] for row in (*self.history, self.summary) for key in row}

    def table(self, key):
        """The rows of a logged table, as dictionaries."""
        content = json.loads((self.folder / "files" / self.history[-1][f"{key}.path"]).read_text())
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def offline_runs(out):
    """In the order they were started."""
    runs = map(OfflineRun, Path(out).glob("wandb/offline-run-*/*.wandb"))
    return sorted(runs, key=lambda run: run.info.start_time.ToNanoseconds())
