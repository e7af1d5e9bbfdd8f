"""Self-supervised losses. Training and online feature updates use the same objects."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ofu.errors import OfuError, check_choice, check_number
from ofu.maths.simplex import entropy
from ofu.nn.augment import contrastive_view
from ofu.nn.network import Network, Output
from ofu.nn.normalise import Normalisation


class Objective(nn.Module):
    """A task made from unlabeled images. A subclass needs only `forward`."""

    def build(self, network: Network) -> None:
        """Create the objective's own layers."""

    def follow(self, network: Network, momentum: float | None = None) -> None:
        """Called after each gradient step on `network`, and with a momentum of 0 before the first."""

    def pose(self, x: Tensor, normalisation: Normalisation, draw: torch.Generator) -> tuple[Tensor, Tensor]:
        """The network's inputs, and the targets to score its output against."""
        return x, x.new_empty(0)

    def forward(self, output: Output, targets: Tensor) -> Tensor:
        raise NotImplementedError


class Entropy(Objective):
    """Mean entropy of the prediction."""

    def forward(self, output: Output, targets: Tensor) -> Tensor:
        return entropy(output.logits.float()).mean()


class Rotation(Objective):
    """Cross-entropy of a second head on which quarter turn was applied."""

    def build(self, network: Network) -> None:
        self.head = nn.Linear(network.head.in_features, 4)

    def pose(self, x: Tensor, normalisation: Normalisation, draw: torch.Generator) -> tuple[Tensor, Tensor]:
        turns = torch.randint(4, (len(x),), generator=draw).to(x.device, non_blocking=True)
        # An oblong image is cut to its central square and stretched back, so its shape gives nothing away.
        height, width = x.shape[2:]
        side = min(height, width)
        square = x.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
        turned = square
        for k in (1, 2, 3):
            turned = torch.where(turns.view(-1, 1, 1, 1) == k, square.rot90(k, (2, 3)), turned)
        if height != width:
            turned = F.interpolate(turned, (height, width), mode="bilinear")
        return turned, turns

    def forward(self, output: Output, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(output.features).float(), targets)


class MoCo(Objective):
    """Pick each view's key, made by a moving average of the network, among the batch's keys."""

    def __init__(self, momentum: float = 0.99, temperature: float = 0.2, dimensions: int = 128) -> None:
        super().__init__()
        check_number("momentum", momentum, 0, 1)
        check_number("temperature", temperature, above=True)
        check_number("dimensions", dimensions, 1, whole=True)
        self.momentum, self.temperature, self.dimensions = momentum, temperature, dimensions

    def build(self, network: Network) -> None:
        width = network.head.in_features
        self.head, self.key_head = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.dimensions))
            for _ in range(2)
        )
        self.key_head.requires_grad_(False)
        self.key_network = network.copy()
        self.key_model = self.key_network.model

    @torch.no_grad()
    def follow(self, network: Network, momentum: float | None = None) -> None:
        share = 1 - (self.momentum if momentum is None else momentum)
        for keys, queries in ((self.key_model, network.model), (self.key_head, self.head)):
            for key, query in zip(keys.parameters(), queries.parameters(), strict=True):
                key.lerp_(query, share)
        for statistic, current in zip(self.key_model.buffers(), network.model.buffers(), strict=True):
            statistic.copy_(current)

    def pose(self, x: Tensor, normalisation: Normalisation, draw: torch.Generator) -> tuple[Tensor, Tensor]:
        query, key = (
            normalisation(contrastive_view(normalisation.undo(x), draw)).to(x.dtype) for _ in range(2)
        )
        # Running statistics for the keys: shared batch statistics would let a query recognise its key.
        self.key_model.eval()
        with torch.no_grad():
            return query, F.normalize(self.key_head(self.key_network(key).features).float())

    def forward(self, output: Output, targets: Tensor) -> Tensor:
        similarity = F.normalize(self.head(output.features).float()) @ targets.T
        match = torch.arange(len(targets), device=targets.device)
        return F.cross_entropy(similarity.float() / self.temperature, match)


OBJECTIVES: dict[str, type[Objective]] = {"rotation": Rotation, "entropy": Entropy, "moco": MoCo}


def make_objective(ssl: str | Objective | None) -> Objective | None:
    if ssl is None or isinstance(ssl, Objective):
        return ssl
    check_choice("ssl loss", ssl, ["none", *OBJECTIVES])
    return None if ssl == "none" else OBJECTIVES[ssl]()


def own_weights(objective: Objective) -> dict[str, Tensor]:
    """The objective's trained layers, without the copies that `follow` rebuilds."""
    return {name: p.detach().cpu().clone() for name, p in objective.named_parameters() if p.requires_grad}


def load_own_weights(objective: Objective, weights: dict[str, Tensor]) -> None:
    expected = {name: p.shape for name, p in own_weights(objective).items()}
    if expected != {name: p.shape for name, p in weights.items()}:
        raise OfuError(
            f"The given ssl weights do not fit {type(objective).__name__}, which has {list(expected)}."
        )
    objective.load_state_dict(weights, strict=False)
