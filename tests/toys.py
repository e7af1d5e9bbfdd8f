"""A three-class problem on 8 × 8 images, and a network that learns it in a fraction of a second."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

from ofu.methods import RECIPES, make_method
from ofu.methods.label_shift.oracle import Oracle

CLASSES = 3


def images(labels, seed=0):
    """Each class tints one channel, under noise; a top-to-bottom gradient shows which way is up."""
    noise = torch.rand(len(labels), 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    tint = torch.rand(len(labels), 3, 1, 1, generator=torch.Generator().manual_seed(seed + 1000))
    signal = 0.12 * F.one_hot(labels, 3)[:, :, None, None] + 0.25 * torch.linspace(0, 1, 8)[:, None]
    return 0.4 * noise + 0.2 * tint + signal


def labelled(count, seed=0, prior=None):
    if prior is None:
        labels = torch.arange(count) % CLASSES
    else:
        labels = torch.multinomial(
            torch.tensor(prior), count, True, generator=torch.Generator().manual_seed(seed)
        )
    return images(labels, seed), labels


def stream(steps, size=8, seed=5, prior=(0.8, 0.1, 0.1)):
    return list(labelled(steps * size, seed, prior)[0].split(size))


def network(norm=nn.BatchNorm2d):
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        norm(6),
        nn.ReLU(),
        nn.Conv2d(6, 8, 3, 2),
        norm(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(72, CLASSES),
    )


@functools.cache
def _trained():
    with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(0)
        model = network()
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(60):
            x, y = labelled(48, seed=100 + step)
            F.cross_entropy(model(x), y).backward()
            optimiser.step()
            optimiser.zero_grad()
    return model.eval()


def model():
    """A fresh copy of the trained network, about 80% accurate."""
    return copy.deepcopy(_trained())


VAL = labelled(90, seed=1)
TRAIN = labelled(120, seed=2)


def _is_oracle(name):
    return any(isinstance(adapter, Oracle) for adapter in make_method(name, {}, oracles=True)[0].adapters)


NAMES = [name for name in RECIPES if not _is_oracle(name)]
_COMBINED = [
    ("source", {"ssl": "entropy", "tau": 3}),
    ("flhftl", {"ssl": "rotation", "tau": 3}),
    ("ftfwh", {"ssl": "entropy", "tau": 3, "refit": "exact"}),
    ("rogd", {"ssl": "moco", "tau": 3}),
    ("atlas", {"ssl": "entropy", "tau": 3}),
    ("tent", {"ods": "do"}),
    ("cotta", {"ods": "so"}),
    ("note", {"ods": "do"}),
]
METHODS = [(name, {}) for name in NAMES] + [(name, options) for name, options in _COMBINED if name in NAMES]
"""(name, keywords) of every method that needs no oracle, and of the combinations. Add `val` and `train`."""
METHOD_IDS = [
    "-".join([name, *(v for v in options.values() if isinstance(v, str))]) for name, options in METHODS
]
