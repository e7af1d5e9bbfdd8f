"""Running train.py and adapt.py from tests: in this process, which is quick, or in a new one."""

import contextlib
import csv
import importlib
import io
import json
import logging
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from PIL import Image

import toys

ROOT = Path(__file__).resolve().parents[1]
CLASSES = ["blue", "green", "red"]
"""The folder names of `toy_folder`, in class order."""


class Result(NamedTuple):
    code: int
    out: str
    err: str


@contextlib.contextmanager
def _composing_once(arguments):
    """Spares Hydra the work that is most of a short run. Tests in a new process have it as it is.

    It copies its whole store for each composition, and composes once only to see if a preset is a sweep.
    """
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(ConfigStore, "__deepcopy__", lambda self, _: self, create=True)
        )
        if not any(word in str(item) for item in arguments for word in ("experiment=", "hydra")):
            patches.enter_context(mock.patch.object(Hydra, "get_mode", return_value=None))
        yield


def attempt(program, *arguments):
    """Call `ofu.cli.<program>.main` as a shell would."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    notes = logging.getLogger("ofu")
    with (
        mock.patch.object(sys, "argv", [program, *map(str, arguments)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(notes, "handlers", []),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        _composing_once(arguments),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        torch.random.fork_rng(devices=[]),
        contextlib.ExitStack() as undo,
    ):
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))
        try:
            importlib.import_module(f"ofu.cli.{program}").main()
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, out.getvalue(), err.getvalue())


def run(program, *arguments):
    result = attempt(program, *arguments)
    assert result.code == 0, result.err
    return result


def refused(program, *arguments):
    """The one line of error that a mistake must get."""
    result = attempt(program, *arguments)
    assert result.code != 0
    assert "Traceback" not in result.err
    assert "Error executing" not in result.err
    (line,) = [line for line in result.err.splitlines() if line.startswith("error: ")]
    return line


def spawn(program, *arguments, **options):
    command = [sys.executable, ROOT / f"{program}.py", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def summary(out):
    return json.loads((Path(out) / "summary.json").read_text())


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_image(x, path):
    """Write a (3, H, W) tensor in [0, 1]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((x * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()).save(path)


def load_images(folder, names):
    """Files as a batch in [0, 1], read without ofu."""
    return torch.from_numpy(np.stack([Image.open(folder / name) for name in names])).permute(0, 3, 1, 2) / 255


def write_folder(root, count, seed=0, classes=CLASSES):
    """`count` toy images in class folders."""
    for i, (x, label) in enumerate(zip(*toys.labelled(count, seed), strict=True)):
        save_image(x, root / classes[label] / f"{i}.png")
    return root
