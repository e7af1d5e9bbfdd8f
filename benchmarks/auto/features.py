"""Run `auto`, whole or with a part switched off, over streams of cached features from many data sets.

    OFU_SHARED=DIR python -m benchmarks.auto.features shared [--variants auto "5% labelled"]
    OFU_SHARED=DIR python -m benchmarks.auto.features OUT/blind.zip       # from python -m benchmarks.new_data

Each stream's errors and its last interval of accuracy go into results/auto_features.csv, in percent. A
variant that switches a part off is played on one backbone a data set.
"""

import argparse
import logging
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import ofu
from benchmarks import records
from benchmarks.tasks import shared
from ofu.core import blend, fitted, runs

RESULTS = records.RESULTS / "auto_features.csv"
KEY = ("archive", "variant", "task", "stream")
WHOLE = {"auto": 0.0, "5% labelled": 0.05}
OPTIONS = {"no gate": {"gate": False}, "no val": {"val": None}}
DROPPED = {
    "no discriminants": fitted.TERMS[2:5],
    "no balanced discriminant": fitted.TERMS[4:5],
    "no runs": ("runs",),
    "no lasting votes": ("lasting votes",),
    "no lasting mix": ("lasting mix",),
    "no change of mix": ("change of mix",),
}
REPLACED = {
    "no hedge": (fitted, "gate_weights", partial(fitted.gate_weights, hedge=0)),
    "no recent votes": (blend, "pull", lambda *_: 0.0),
    "no focus": (runs, "focus", lambda *_: torch.ones(())),
    "independent rows": (blend, "independence", lambda _: 1.0),
}
"""A module, one of its functions, and what takes that function's place."""


@contextmanager
def without(terms: tuple[str, ...]) -> Iterator[None]:
    """The gate is not fitted again. A head's weight goes to the calibrated scores."""
    gate, dropped = fitted.gate, torch.tensor([term in terms for term in fitted.TERMS])

    def reduced(symptoms: dict[str, float]) -> tuple[torch.Tensor, float, float]:
        weights, *rest = gate(symptoms)
        return weights * ~dropped + (weights * dropped)[:5].sum() * fitted.UNADAPTED, *rest

    with mock.patch.object(fitted, "gate", reduced):
        yield


def measure(archive: Path, variant: str) -> Iterator[records.Row]:
    import suite

    names = [Path(entry).stem for entry in zipfile.ZipFile(archive).namelist()]
    if variant not in WHOLE:
        names = list({name.split(".")[0]: name for name in names if not name.endswith(".clip")}.values())

    def make(task: suite.Task) -> ofu.Online:
        return ofu.Online(task.head(), **{"val": task.val()} | OPTIONS.get(variant, {}))

    replaced = mock.patch.object(*REPLACED[variant]) if variant in REPLACED else nullcontext()
    with without(DROPPED.get(variant, ())), replaced:
        for result in suite.run(make, names, WHOLE.get(variant, 0), archive):
            figures = {"frozen": result.frozen, "auto": result.adapted, "accuracy": result.accuracy}
            figures |= {
                end: result.signals.get(f"accuracy_{end}", absent)
                for end, absent in (("low", 0), ("high", 100))
            }
            about = {
                "archive": archive.stem,
                "variant": variant,
                "task": result.task,
                "stream": result.stream,
            }
            yield about | {name: round(value, 2) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archives", nargs="+")
    variants = [*WHOLE, *OPTIONS, *DROPPED, *REPLACED]
    parser.add_argument("--variants", nargs="+", choices=variants, default=list(WHOLE))
    given = parser.parse_args()
    warnings.simplefilter("ignore", ofu.OfuWarning)
    logging.disable(logging.WARNING)
    sys.path.append(str(shared() / "features"))
    for name in given.archives:
        for variant in given.variants:
            archive = shared() / "features/features.zip" if name == "shared" else Path(name)
            records.merge(RESULTS, list(measure(archive, variant)), KEY)


if __name__ == "__main__":
    main()
