"""Everything that needs a GPU: the marked tests, the benchmark, and the papers' ResNet-18 experiments.

    python benchmarks/gpu.py [part ...] --data FOLDER

FOLDER holds CIFAR-10 as train/<class>/ and test/<class>/. With no part named, all run in order. Each is
meant to take under ten minutes on an H100, goes on from where it stopped if run again, and writes
`--out`/<part>.json.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import ofu
from ofu.report import find_runs, group_runs
from timings.clock import interleaved, machine, rounded
from timings.programs import run_program

HERE = Path(__file__).parent
LOSSES = ("rotation", "entropy", "moco")
SIX = "fth,ftfwh,rogd,uogd,atlas,flhftl"


class Parts:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out, self.device = options, options.out, torch.device(options.device)
        self.common = [f"trainer.accelerator={self.device.type}", "trainer.enable_progress_bar=false"]

    def ckpt(self, name: str) -> Path:
        return self.out / "models" / name / "model.ckpt"

    def tests(self) -> dict[str, Any]:
        report = self.out / "tests.xml"
        command = [sys.executable, "-m", "pytest", "-m", "gpu", f"--junitxml={report.resolve()}"]
        subprocess.run(command, cwd=HERE.parent, check=False)
        suite = ElementTree.parse(report).getroot()[0]
        return {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}

    def speed(self) -> dict[str, Any]:
        path = self.out / "speed-sections.json"
        sections = ["label_shift", "test_time", "adapt", "train", "classes"]
        command = [sys.executable, HERE / "speed.py", *sections, "--device", str(self.device), "--out", path]
        subprocess.run(command, check=True)
        return json.loads(path.read_text())

    def train(self, name: str) -> dict[str, Any]:
        run_program(
            "train",
            *(
                "data=folder",
                f"data.root={self.options.data}",
                f"model={self.options.model}",
                "batch_size=256",
            ),
            *(["ssl=none", "model.iabn=true"] if name == "iabn" else [f"ssl={name}"]),
            *(f"trainer.max_epochs={self.options.epochs}", "trainer.precision=bf16-mixed"),
            *(f"out={self.ckpt(name).parent}", "resume=true", *self.common),
        )
        return ofu.load_model(self.ckpt(name)).metrics

    def sweeps(self, name: str, model: str, *grids: str) -> dict[str, Any]:
        """Each grid is a command line. Returns each stream's table."""
        fixed = [f"ckpt={self.ckpt(model)}", f"out={self.out / name}", *self.common]
        for grid in grids:
            run_program("adapt", "-m", *grid.split(), *fixed)
        return {
            group.title: {
                v.label: {"error": v.error, "seconds": v.seconds, "frozen_error": group.frozen}
                for v in group.variants
            }
            for group in group_runs(find_runs([self.out / name])[0])
        }

    def cost(self) -> dict[str, Any]:
        """FLH-FTL-OFU's time with each refit, at each precision."""
        job = f"method=flhftl ssl=rotation stream.steps={self.options.steps} score_source=false"
        job += " trainer.precision=32-true,bf16-mixed,16-mixed"
        return self.sweeps(
            "cost", "rotation", f"{job} refit=exact tau=100 seed=0,1,2", f"{job} refit=fast tau=1"
        )

    def compiled(self) -> dict[str, Any]:
        """Milliseconds a step at B = 10, when the network runs compiled and ofu reweights its logits."""
        model = ofu.load_model(self.ckpt("rotation")).model.to(self.device, memory_format=torch.channels_last)
        x = torch.randn(10, 3, 32, 32, device=self.device).contiguous(memory_format=torch.channels_last)
        labels, cases = torch.arange(100) % 10, {}
        for mode in ("eager", "default", "reduce-overhead"):
            network = torch.no_grad()(model.forward if mode == "eager" else torch.compile(model, mode=mode))
            val = (3 * torch.eye(10)[labels], labels)
            adapter = ofu.Online(torch.nn.Identity(), "flhftl", val=val, device=self.device)
            cases[mode] = lambda _, network=network, adapter=adapter: adapter(network(x).clone())
        return {mode: rounded(1000 * seconds) for mode, seconds in interleaved(cases, 9, 50).items()}

    def ols(self, loss: str, corruption: str) -> dict[str, Any]:
        job = f"corruption={corruption} stream.steps={self.options.steps} trainer.precision=bf16-mixed"
        job += " seed=0,1,2"
        grids = [f"{job} method=auto,oracle", f"{job} method=source,{SIX} ssl=none,{loss}"]
        return self.sweeps(f"ols-{loss}-{corruption}", loss, *grids)

    def ods(self, model: str, *methods: str) -> dict[str, Any]:
        job = f"shift=open_world corruption=all stream.steps={max(15, self.options.steps * 3 // 5)}"
        return self.sweeps(
            f"ods-{model}", model, *(f"{job} trainer.precision=bf16-mixed {m}" for m in methods)
        )

    def table(self) -> dict[str, Callable[[], dict[str, Any]]]:
        plain = ["method=bn,tent,eata,auto", "method=lame method.norm=batch", "method=tent ods=do"]
        return {
            "tests": self.tests,
            "speed": self.speed,
            **{f"train-{name}": partial(self.train, name) for name in (*LOSSES, "none", "iabn")},
            "cost": self.cost,
            "compiled": self.compiled,
            **{f"ols-{s}-{c}": partial(self.ols, s, c) for s in LOSSES for c in ("none", "fog")},
            "ods": partial(self.ods, "none", *(f"{m} seed=0,1,2" for m in plain), "method=cotta ods=none,do"),
            "ods-note": partial(self.ods, "iabn", "method=note ods=none,so,do seed=0,1,2"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    parts = Parts(options)
    table = parts.table()
    if unknown := set(options.parts) - set(table):
        parser.error(f"no part is named {min(unknown)}; choose from {' '.join(table)}")
    if parts.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.parts or table:
        began = time.monotonic()
        results = table[name]()
        record = {"machine": machine(parts.device), "seconds": time.monotonic() - began, "results": results}
        (options.out / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        print(f"{name}: {record['seconds']:.0f} s", flush=True)


if __name__ == "__main__":
    main()
