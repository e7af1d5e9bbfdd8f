"""Run methods through adapt.py under the papers' protocol, on clean images and under fog at severity 5.

    python benchmarks/auto_fog.py runs/c10/model.ckpt runs/auto_fog [--methods auto flhftl tracker+rotation]

The shift is sinusoidal, over 1,000 batches of 10. Each seed's error goes to results/auto_fog.json, in percent.
"""

import json
import subprocess
import sys
from pathlib import Path

from auto_common import parser, record

ADAPT = Path(__file__).parents[1] / "adapt.py"
PROTOCOL = ["shift=sinusoidal", "stream.steps=1000", "stream.batch_size=10", "corruption.severity=5"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("ckpt", type=Path)
    arguments.add_argument("out", type=Path, help="a folder for the runs; finished ones are not repeated")
    arguments.add_argument("--methods", nargs="+", default=["auto"], help="METHOD or METHOD+SSL")
    arguments.add_argument("--corruptions", nargs="+", default=["fog", "none"])
    arguments.add_argument("--seeds", default="0,1,2")
    given = arguments.parse_args()
    for name in given.methods:
        method, _, ssl = name.partition("+")
        for corruption in given.corruptions:
            out = given.out / f"{name}-{corruption}"
            keys = {"ckpt": given.ckpt, "method": method, "ssl": ssl or "none", "corruption": corruption}
            keys |= {"seed": given.seeds, "out": out}
            overrides = [f"{key}={value}" for key, value in keys.items()]
            subprocess.run([sys.executable, ADAPT, "-m", *overrides, *PROTOCOL], check=True)
            summaries = [json.loads(path.read_text()) for path in sorted(out.glob("*/summary.json"))]
            errors = {key: [round(100 * s[key], 2) for s in summaries] for key in ("error", "source_error")}
            record("auto_fog", f"{name} {corruption}", {"seeds": given.seeds, **errors})


if __name__ == "__main__":
    main()
