"""Frames that show the same scene again, as most frames of a video do.

The pictures are small, so a call costs more than its arithmetic. They are therefore worked on in NumPy, whose
calls are several times cheaper than torch's once a network's pass has emptied the processor's caches.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 32
LOWEST, HIGHEST = 2, 10
"""The frequencies of a fingerprint, in cycles a picture. Lower ones hold light, and higher ones noise."""
KEYFRAMES = 16
"""A frame is compared with this many of the latest scenes, so that cameras may take turns."""


@functools.cache
def _layout() -> tuple[np.ndarray, np.ndarray, np.ndarray, Tensor]:
    """The windowed Fourier transform's matrices, the frequencies in use, and what takes out their trend."""
    window = torch.hann_window(SIDE + 2, periodic=False)[1:-1].sqrt()
    cycles = SIDE * torch.fft.fftfreq(SIDE)
    cycles = cycles[cycles.abs() <= HIGHEST]
    waves = (window * (-2j * torch.pi / SIDE * (cycles[:, None] * torch.arange(SIDE) % SIDE)).exp()).numpy()
    frequencies = torch.cartesian_prod(cycles, cycles[: HIGHEST + 1])
    radii = frequencies.norm(dim=1)
    used = ((radii >= LOWEST) & (radii <= HIGHEST)).nonzero()[:, 0]
    smooth = (-torch.cdist(frequencies[used], frequencies[used]).square() / 8).softmax(0)
    detrend = radii[used, None] * (torch.eye(len(used)) - smooth)
    return waves, waves[: HIGHEST + 1].T.copy(), used.numpy(), detrend - detrend.mean(1, keepdim=True)


def fingerprints(grey: Tensor) -> Tensor:
    """(N, F), of unit length: the fine pattern in the Fourier magnitudes of grey pictures on the CPU.

    Magnitudes ignore a small movement of the camera. Their trend, which is what contrast, blur and noise
    change, is taken out. So the product of two fingerprints is near 1 for one scene, and near 0 for two.
    No few frequencies may decide it, or a fence or a sensor's stripes would make all scenes look like one.
    """
    down, across, used, detrend = _layout()
    pixels = (grey if grey.shape[1:] == (SIDE, SIDE) else F.adaptive_avg_pool2d(grey, SIDE)).numpy()
    centred = pixels - pixels.sum((1, 2), keepdims=True) / SIDE**2
    magnitudes = abs(down @ (centred @ across)).reshape(len(pixels), -1).take(used, 1)
    # For a product of this size NumPy would start threads of its own, which compete with torch's.
    pattern = (torch.from_numpy(magnitudes) @ detrend).numpy()
    typical = np.sort(abs(pattern))[:, len(used) // 2, None]
    pattern = np.tanh(pattern / np.maximum(1.5 * typical, 1e-30))
    return torch.from_numpy(pattern / np.maximum((pattern**2).sum(1, keepdims=True) ** 0.5, 1e-12))


def find_repeats(prints: Tensor, keyframes: Tensor, threshold: float) -> list[bool]:
    """For each fingerprint in turn, whether it matches a keyframe. One that does not becomes a keyframe.

    Frames are compared with keyframes and not with their predecessors, so a slow pan still yields new scenes.
    """
    alike = (prints @ torch.cat([keyframes, prints]).T).numpy() > threshold
    scenes, repeats = list(range(len(keyframes))), []
    for row, matches in enumerate(alike):
        repeats.append(any(matches[scene] for scene in scenes[-KEYFRAMES:]))
        if not repeats[-1]:
            scenes.append(len(keyframes) + row)
    return repeats
