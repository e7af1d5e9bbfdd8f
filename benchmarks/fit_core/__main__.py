"""python -m benchmarks.fit_core [--cache FOLDER]

Simulates streams, fits the gate and the forecast to them, and writes ofu/core/fitted.json. It reads no data.
It takes some twenty minutes of one core, and with a cache it goes on from the worlds that are there.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks.fit_core import networks
from benchmarks.fit_core.examples import examples_of
from ofu import storage
from ofu.core.fitted import WEIGHTS

PART = 100
FIRST_WORLDS = 200


def simulated(cache: Path, seeds: range, gate: networks.Network | None) -> list[object]:
    examples = []
    for start in seeds[::PART]:
        if not (path := cache / f"{start}.pt").exists():
            with torch.no_grad(), storage.replacing(path) as scratch:
                torch.save(
                    [each for seed in range(start, start + PART) for each in examples_of(seed, gate)], scratch
                )
        examples += torch.load(path)
    return examples


def fitted_gate(names: list[str], groups: list[networks.Group], members: int) -> networks.Network:
    torch.manual_seed(0)
    return networks.averaged([networks.fit_gate(names, groups, 8) for _ in range(members)])


def as_text(named: dict[str, networks.Network], worlds: int) -> str:
    """JSON with a line for each row of a matrix."""
    content = {
        name: {
            "inputs": inputs,
            "hidden": hidden.double().round(decimals=4).tolist(),
            "output": output.double().round(decimals=4).tolist(),
        }
        for name, (inputs, hidden, output) in named.items()
    }
    return json.dumps({"worlds": worlds} | content, separators=(",", ":")).replace("],", "],\n") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--worlds", type=int, default=3000)
    parser.add_argument("--members", type=int, default=4, help="the networks that are averaged")
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        # The tracker follows the heads as the gate blends them, so a first gate is needed to simulate it.
        cache = arguments.cache or Path(folder)
        first = fitted_gate(*networks.grouped(simulated(cache, range(FIRST_WORLDS), None)), 2)
        seeds = range(FIRST_WORLDS, FIRST_WORLDS + arguments.worlds)
        names, groups = networks.grouped(simulated(cache, seeds, first))
    gate = fitted_gate(names, groups, arguments.members)
    torch.manual_seed(0)
    forecast = networks.averaged(
        [networks.fit_forecast(names, groups, gate, 6) for _ in range(arguments.members)]
    )
    arguments.out.write_text(as_text({"gate": gate, "forecast": forecast}, arguments.worlds))


if __name__ == "__main__":
    main()
