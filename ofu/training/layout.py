"""The memory layout that a network is trained in."""

import torch
from torch import Tensor

from ofu.nn.modes import modes_restored
from ofu.nn.network import Network, alike


@torch.no_grad()
def try_channels_last(network: Network, x: Tensor) -> torch.memory_format:
    """Move the model to channels-last, which is faster, if it then gives the same result for `x`.

    One that calls `view` on its activations does not. The layout that its inputs need is returned.
    """
    with modes_restored(network.model):
        network.model.eval()
        logits = network(x.clone()).logits
        try:
            network.model.to(memory_format=torch.channels_last)
            if alike(network(x.clone(memory_format=torch.channels_last)).logits, logits, 0.02):
                return torch.channels_last
        except RuntimeError:
            pass
    network.model.to(memory_format=torch.contiguous_format)
    return torch.contiguous_format
