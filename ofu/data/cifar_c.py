"""The official CIFAR-10-C and CIFAR-100-C files, memory-mapped."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ofu.data.corruptions import NAMES
from ofu.data.corruptions.table import SEVERITIES, check_severity
from ofu.errors import OfuError, check_choice

_LAYOUT = (
    "Unpack CIFAR-10-C.tar or CIFAR-100-C.tar, and name the folder that holds labels.npy and <name>.npy."
)


class CifarC:
    """A folder of `labels.npy` and one `<name>.npy` a corruption, each holding the five severities in turn.

    `labels` holds the int64 labels of one severity's rows, which all severities and corruptions share.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        path = self.root / "labels.npy"
        labels = _map(path)
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size or labels.size % SEVERITIES:
            raise OfuError(
                f"{path} must hold integer labels for {SEVERITIES} severities of equal length, "
                f"not {labels.dtype} of shape {labels.shape}. {_LAYOUT}"
            )
        by_severity = np.array(labels, dtype=np.int64).reshape(SEVERITIES, -1)
        if (by_severity != by_severity[0]).any() or by_severity.min() < 0:
            raise OfuError(f"{path} must repeat the same class numbers for each severity. {_LAYOUT}")
        self.labels = torch.from_numpy(by_severity[0])
        self._maps: dict[str, np.ndarray] = {}

    def check(self, name: str) -> None:
        """Refuse a corruption whose file is missing or malformed. Only the file's header is read."""
        check_choice("corruption", name, NAMES)
        if name in self._maps:
            return
        path = self.root / f"{name}.npy"
        images = _map(path)
        shape = (SEVERITIES * len(self.labels), 32, 32, 3)
        if images.dtype != np.uint8 or images.shape != shape:
            raise OfuError(
                f"{path} must hold uint8 of shape {shape} to match labels.npy, "
                f"not {images.dtype} of shape {images.shape}. {_LAYOUT}"
            )
        self._maps[name] = images

    def images(self, name: str, severity: int, index: Tensor) -> Tensor:
        """The uint8 images (N, 3, 32, 32) whose labels are `labels[index]`. Only those rows are read."""
        check_severity(severity)
        self.check(name)
        count = len(self.labels)
        rows = index.cpu().numpy()
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= count)).any():
            raise OfuError(f"The index into {self.root} must be a vector of integers from 0 to {count - 1}.")
        images = self._maps[name][rows.astype(np.int64) + (severity - 1) * count]
        return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()

    def __getstate__(self) -> dict[str, object]:
        # Pickling a memory map would copy its whole file.
        return {**self.__dict__, "_maps": {}}


def _map(path: Path) -> np.ndarray:
    if not path.is_file():
        raise OfuError(f"{path} is missing. {_LAYOUT}")
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise OfuError(f"{path} is unreadable, cut short or not a NumPy array. {_LAYOUT}") from error
