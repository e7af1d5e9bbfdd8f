"""Fitting the head of a pretrained network before the rest of it moves."""

import torch
from torch import Tensor

from ofu.data.sets import ImageSet
from ofu.inputs.source import balanced
from ofu.maths.heads import logistic_refit, with_ones
from ofu.nn.modes import modes_restored
from ofu.nn.network import Network, device_of
from ofu.nn.normalise import Normalisation
from ofu.seeding import generator

MOST_IMAGES = 4096


def linear_probe(network: Network, normalisation: Normalisation, images: ImageSet, classes: int) -> Tensor:
    """The (classes, features + 1) logistic regression on the frozen features, with the bias last.

    A random head would send large, meaningless gradients through the features in the first steps, and spoil
    them for other domains: Kumar et al. 2022, https://arxiv.org/abs/2202.10054.
    """
    device = device_of(network.model)
    chosen = balanced(images.labels, max(MOST_IMAGES, 4 * classes), generator(0, "probe"))
    with torch.no_grad(), modes_restored(network.model):
        network.model.eval()
        batches = (normalisation(images.images(index).to(device)).contiguous() for index in chosen.split(32))
        features = torch.cat([network(x).features.float() for x in batches])
    # Standardised as a whole, so that one penalty suits every backbone.
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    start = features.new_zeros(classes, features.shape[1] + 1)
    with torch.enable_grad():
        head = logistic_refit(
            with_ones((features - centre) / scale), images.labels[chosen].to(device), start, 10 / len(chosen)
        )
    weight = head[:, :-1] / scale
    return torch.cat([weight, (head[:, -1] - weight @ centre)[:, None]], 1)
