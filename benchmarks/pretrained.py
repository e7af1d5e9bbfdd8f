"""Pretrained models by name, on the real tasks in $OFU_SHARED/real.

    python benchmarks/pretrained.py agreement   # adapt.py against each model's own library
    python benchmarks/pretrained.py finetune    # experiment=finetune on the photos of PACS
    python benchmarks/pretrained.py decoding    # reduced-size decoding of 12 MP JPEGs

Needs the `timm` and `transformers` extras, and downloads the weights from Hugging Face. The figures are
merged into benchmarks/results/pretrained.json.
"""

import argparse
import csv
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor

import ofu
from ofu.data.images import decode_image
from ofu.pretrained import fetch

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/pretrained.json"
RESNET18 = "timm/resnet18.a1_in1k"


def unpack(task: str, folder: Path) -> None:
    zipfile.ZipFile(Path(os.environ["OFU_SHARED"]) / "real" / f"{task}.zip").extractall(folder)


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def call(program: str, *keys: str) -> None:
    subprocess.run([sys.executable, ROOT / program, *keys], check=True)


def own_library(name: str) -> Callable[[Image.Image], Tensor]:
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda image: model(transform(image)[None])
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name)
    processor = AutoImageProcessor.from_pretrained(name)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


@torch.inference_mode()
def agreement(name: str, folder: Path, _: int) -> dict[str, float]:
    unpack("imagenet", folder)
    out, table = folder / "out", rows(folder / "test.csv")
    call("adapt.py", f"model={name}", f"stream.path={folder / 'test'}", "method=source", f"out={out}")
    classes = json.loads((out / "summary.json").read_text())["classes"]
    found = {f"test/{row['sample']}": row["prediction"].lstrip("'") for row in rows(out / "predictions.csv")}
    ours = np.array([classes.index(found[row["path"]]) for row in table])
    classify = own_library(name)
    theirs = np.array([classify(Image.open(folder / row["path"]).convert("RGB")).argmax() for row in table])
    ids = json.loads((folder / "task.json").read_text())["classes"]
    truth = np.array([ids.index(row["label"]) for row in table])
    return {
        "images": len(table),
        "same": int((ours == theirs).sum()),
        "error": float((ours != truth).mean()),
        "library_error": float((theirs != truth).mean()),
    }


def finetune(name: str, folder: Path, seed: int) -> dict[str, float]:
    unpack("pacs", folder)
    parts = {part: rows(folder / f"{part}.csv") for part in ("train", "val", "test")}
    lines = [f"{row['path']},{row['label']},{part}\n" for part, table in parts.items() for row in table]
    (folder / "photos.csv").write_text("path,label,split\n" + "".join(lines))
    data = ["data=folder", f"data.root={folder / 'photos.csv'}", f"out={folder / 'out'}", f"seed={seed}"]
    call("train.py", *data, f"model={name}", "experiment=finetune")
    metrics = ofu.load_model(folder / "out").metrics
    errors = {f"{part}_error": 1 - metrics[f"{part}_accuracy"] for part in ("val", "test")}
    return {part: len(table) for part, table in parts.items()} | errors | {"seed": seed}


@torch.inference_mode()
def decoding(name: str, folder: Path, seed: int, count: int = 200) -> dict[str, float]:
    """The photos are ImageNet's, enlarged to 4,000 × 3,000 and given sensor noise. Times are CPU times."""
    unpack("imagenet", folder)
    published = fetch(name, 3, {}, weights=False)
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    noise = np.random.default_rng(seed).normal(0, 4, (3000, 4000, 3)).astype(np.int16)
    total: Counter[str] = Counter()
    for row in rows(folder / "test.csv")[:count]:
        large = (
            Image.open(folder / row["path"]).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR)
        )
        file, predicted = io.BytesIO(), set()
        Image.fromarray((np.asarray(large) + noise).clip(0, 255).astype(np.uint8)).save(
            file, "JPEG", quality=90
        )
        for key, fast in (("exact_ms", False), ("fast_ms", True)):
            start = time.process_time()
            pixels = decode_image(file.getvalue(), replace(published.geometry, fast_decode=fast))
            decoded = time.process_time()
            predicted.add(int(model(published.normalisation(pixels[None])).argmax()))
            total[key] += 1000 * (decoded - start) / count
            total["model_ms"] += 1000 * (time.process_time() - decoded) / (2 * count)
        total["same"] += len(predicted) == 1
        total["megabytes"] += file.tell() / 1e6 / count
    return {"images": count, **total}


def main() -> None:
    jobs = {"agreement": agreement, "finetune": finetune, "decoding": decoding}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    usual = [RESNET18, "microsoft/resnet-50"] if options.job == "agreement" else [RESNET18]
    for name in options.models or usual:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["OFU_CACHE"] = f"{folder}/cache"
            found = jobs[options.job](name, Path(folder), options.seed)
        print(name, found)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results.setdefault(options.job, {})[name] = found
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
