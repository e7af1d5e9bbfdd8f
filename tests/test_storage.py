"""Reading and writing files: damage, foreign objects, and a full disk."""

import argparse
import errno
import fractions
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from ofu import storage
from ofu.errors import OfuError


def test_a_block_of_zeros_inside_a_tensor_is_noticed(tmp_path):
    path = tmp_path / "state.ckpt"
    storage.write({"values": torch.ones(10_000)}, path)
    content = bytearray(path.read_bytes())
    content[8192:12288] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(OfuError, match="damaged"):
        storage.read(path)


def test_numpy_values_and_parsed_arguments_load_and_other_objects_are_named(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({"best": np.float64(0.8), "curve": np.arange(3), "args": argparse.Namespace(lr=0.1)}, path)
    content = storage.read(path)
    assert (content["best"], content["curve"].tolist(), content["args"].lr) == (0.8, [0, 1, 2], 0.1)
    assert argparse.Namespace not in torch.serialization.get_safe_globals()
    torch.save({"share": fractions.Fraction(1, 3)}, path)
    with pytest.raises(OfuError, match=r"fractions\.Fraction"):
        storage.read(path)


def test_a_full_disk_gets_one_line(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(Path, "open", lambda path, mode: Full(path, mode))
    with pytest.raises(OfuError, match=r"Cannot write .*No space left"):
        storage.write({"values": torch.ones(10_000)}, tmp_path / "state.ckpt")
    assert not list(tmp_path.iterdir())
