"""How long the commands take to answer without running, beside `import torch`.

python benchmarks/commands.py
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 5
COMMANDS = [
    ["-c", "import torch"],
    *(["adapt.py", key] for key in ("--help", "metod=tent", "stream.path=nowhere")),
    *(["train.py", *keys] for keys in (["--help"], ["fit.rl=0.1"], ["data=folder", "data.root=nowhere"])),
]


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True)
    assert done.returncode in (0, 2), done.stderr
    return time.perf_counter() - began


if __name__ == "__main__":
    rounds = [list(map(seconds, COMMANDS)) for _ in range(ROUNDS)]
    medians = [round(statistics.median(times), 3) for times in zip(*rounds, strict=True)]
    results = dict(zip(map(" ".join, COMMANDS), medians, strict=True))
    (ROOT / "benchmarks/results/commands.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))
