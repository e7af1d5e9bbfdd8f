"""experiment=compare on real samples, checked against `Online` on tensors. Needs OFU_SHARED.

    python benchmarks/compare_real.py [key=value ...]

The clean sample of a task is a shuffled half of its validation images, with the other half as `data.root`.
With keys for adapt.py, such as method=auto, the figures are printed and not saved.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import ofu
from ofu.cli import adapt

sys.path.append(str(Path(os.environ["OFU_SHARED"]) / "real"))
import tasks

RESULT = Path(__file__).parent / "results/compare_real.json"
KEYS = sys.argv[1:]


def compared(task: tasks.Task, folder: Path, val: str, stream: str) -> dict:
    out = folder / f"runs/{stream}"
    sys.argv[1:] = [
        *(
            "experiment=compare",
            "model=tasks:small",
            f"model.weights={folder / task.weights}",
            "model.size=32",
        ),
        *(f"model.{key}={task.about[key]}" for key in ("mean", "std", "classes")),
        *(f"data.root={folder / val}.csv", f"stream.path={folder / stream}.csv", f"out={out}"),
        f"stream.batch_size={tasks.BATCH}",
        *KEYS,
    ]
    adapt.main()
    return json.loads((out / "comparison.json").read_text())


def in_python(task: tasks.Task, stream: tasks.Pair, keys: str) -> float:
    """The error that tasks.py prints."""
    moments = {key: task.about[key] for key in ("mean", "std")}
    keywords = dict(key.removeprefix("method.").split("=") for key in keys.split())
    adapter = ofu.Online(task.model(), val=task.val(), **moments, **keywords)
    return tasks.error(adapter, stream) / 100


def write_halves(folder: Path) -> None:
    header, *rows = (folder / "val.csv").read_text().splitlines()
    rows.sort(key=lambda row: row.split(",")[1])
    for name, half in (("half", rows[::2]), ("clean", rows[1::2])):
        random.Random(0).shuffle(half)
        (folder / f"{name}.csv").write_text("\n".join([header, *half]))


def main() -> None:
    results = {}
    for task in map(tasks.Task, ("signs", "malaria")):
        with tempfile.TemporaryDirectory() as scratch:
            task.archive.extractall(folder := Path(scratch))
            for name, stream in task.streams():
                results[f"{task.name}, {name}"] = found = compared(task, folder, "val", name)
                for entry in found["methods"]:
                    entry["error_in_python"] = in_python(task, stream, entry["keys"])
            write_halves(folder)
            results[f"{task.name}, clean"] = compared(task, folder, "half", "clean")
    if KEYS:
        print(json.dumps(results))
    else:
        RESULT.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
