"""What torchvision does to GoogLeNet and Inception only when it loads their weights itself."""

from typing import Any

from torch import Tensor

_AUXILIARY = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}


def as_torchvision_loads(
    name: str, weights: dict[str, Tensor], classes: int, keep_auxiliary: bool | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments under which the architecture runs these weights as meant, and the weights that it needs.

    The published weights expect `transform_input`. The auxiliary heads serve only in training, and a file may
    lack them or have them for other classes; by default they are kept if they fit.
    """
    prefixes = _AUXILIARY.get(name.removeprefix("torchvision/"))
    if prefixes is None:
        return {}, weights
    main = {key: tensor for key, tensor in weights.items() if not any(part in key for part in prefixes)}
    if keep_auxiliary is None:
        heads = [t for key, t in weights.items() if key not in main and key.endswith(("fc.bias", "fc2.bias"))]
        keep_auxiliary = bool(heads) and all(len(head) == classes for head in heads)
    arguments = {"transform_input": True, "aux_logits": keep_auxiliary, "init_weights": False}
    return arguments, weights if keep_auxiliary else main
