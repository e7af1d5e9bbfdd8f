"""Adapt pretrained timm models, given a new head for EuroSAT, from a stock Trainer.

    python benchmarks/outside_models.py DIR/eurosat resnet18 frozen flhftl auto
    python benchmarks/outside_models.py DIR/eurosat dinov2 frozen flhftl tent --batches 50 --streams classes

Needs the `timm` extra, and downloads the weights from Hugging Face. Each seed splits the folder anew: 45% to
fit the head, 15% for validation, and 40% to draw streams from. In the stream "classes", the mix is drawn
from a Dirichlet(0.3) every 25 batches of 16. In "fog", the second half is also under fog of severity 3. Every
method has its default options. Errors are merged into benchmarks/results/outside_models.json.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import load_file
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import normalize, pil_to_tensor

import ofu
from ofu.data.corruptions import corrupt

RESULTS = Path(__file__).parent / "results/outside_models.json"
CLASSES, BATCH, STRETCH = 10, 16, 25
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TIMM_NAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def resnet18() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES)


def dinov2() -> nn.Module:
    """DINOv2's ViT-S/14, whose only normalisation is LayerNorm, from its makers' file. It sees 56 pixels."""
    model = timm.create_model("vit_small_patch14_dinov2", img_size=56, num_classes=CLASSES)
    given = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    weights = {name: tensor for name, tensor in model.state_dict().items() if name.startswith("head.")}
    for name, tensor in given.items():
        if ".query." in name:
            tensor = torch.cat([given[name.replace("query", part)] for part in ("query", "key", "value")])
        for theirs, ours in (TIMM_NAMES | {"attention.attention.query": "attn.qkv"}).items():
            name = name.replace(theirs, ours)
        if name in model.state_dict():
            weights[name] = tensor
    model.load_state_dict(checkpoint_filter_fn(weights, model))
    return model


MODELS = {"resnet18": (resnet18, 64), "dinov2": (dinov2, 56)}


class Classifier(LightningModule):
    """A module as anyone might write it, with no word of ofu."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.accuracy = net, MulticlassAccuracy(CLASSES, average="micro")

    def test_step(self, batch: list[Tensor]) -> None:
        self.accuracy.update(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)


def prepared(pixels: Tensor, side: int) -> Tensor:
    return normalize(F.interpolate(pixels / 255, side, mode="bilinear", antialias=True), MEAN, STD)


def fit_head(head: nn.Linear, features: Tensor, labels: Tensor) -> None:
    """Logistic regression on standardised features, with the standardisation folded in."""
    centre, scale = features.mean(0), features.std(0) + 1e-3
    standard = (features - centre) / scale
    weight, bias = (torch.zeros_like(p, requires_grad=True) for p in (head.weight, head.bias))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(F.linear(standard, weight, bias), labels) + 0.01 * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimiser.step(closure)
    head.load_state_dict({"weight": weight / scale, "bias": bias - weight @ (centre / scale)})


def drifting(pool: Tensor, labels: Tensor, batches: int, seed: int) -> Tensor:
    """Positions from `pool`, with replacement."""
    draw, known = np.random.default_rng(seed), labels[pool].numpy()
    stretches = []
    for _ in range(-(-batches // STRETCH)):
        chances = (draw.dirichlet([0.3] * CLASSES) / np.bincount(known))[known]
        stretches.append(draw.choice(pool.numpy(), STRETCH * BATCH, p=chances / chances.sum()))
    return torch.from_numpy(np.concatenate(stretches))[: batches * BATCH]


def error(net: nn.Module, x: Tensor, y: Tensor, callbacks: list) -> float:
    """In percent, by the host's own metric."""
    trainer = Trainer(callbacks=callbacks, devices=1, logger=False, enable_progress_bar=False)
    (scores,) = trainer.test(Classifier(net), DataLoader(TensorDataset(x, y), BATCH), verbose=False)
    return round(100 * (1 - scores["accuracy"]), 2)


def record(keys: list[str], value: float) -> dict[str, float]:
    results = leaf = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for key in keys[:-1]:
        leaf = leaf.setdefault(key, {})
    leaf[keys[-1]] = value
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    return leaf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("methods", nargs="+", help="frozen is the model without ofu")
    parser.add_argument("--streams", nargs="+", choices=("classes", "fog"), default=("classes", "fog"))
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--seeds", nargs="+", type=int, default=(0, 1, 2))
    options = parser.parse_args()

    folder = ImageFolder(options.folder, pil_to_tensor)
    pixels, labels = torch.stack([image for image, _ in folder]), torch.tensor(folder.targets)
    make, side = MODELS[options.model]
    net = make().eval()
    with torch.no_grad():
        parts = (net.forward_features(prepared(part, side)) for part in pixels.split(64))
        features = torch.cat([net.forward_head(part, pre_logits=True) for part in parts])

    for seed in options.seeds:
        draw = torch.Generator().manual_seed(seed)
        cuts = [int(share * len(labels)) for share in (0.45, 0.6)]
        train, val, pool = torch.randperm(len(labels), generator=draw).tensor_split(cuts)
        fit_head(net.get_classifier(), features[train], labels[train])
        source = {"val": (prepared(pixels[val], side), labels[val]), "source_prior": labels[train].bincount()}
        index = drifting(pool, labels, options.batches, seed)
        for stream in options.streams:
            images, half = pixels[index], len(index) // 2
            if stream == "fog":
                images[half:] = corrupt(images[half:], "fog", 3, generator=draw)
            for method in options.methods:
                callbacks = [] if method == "frozen" else ofu.make_callbacks(method, restore=True, **source)
                found = error(net, prepared(images, side), labels[index], callbacks)
                keys = [f"{options.model}, {options.batches} batches", stream, method, f"seed {seed}"]
                seeds = record(keys, found)
                print(
                    *keys, f"{found}%", f"mean {statistics.mean(seeds.values()):.2f}%", sep=" | ", flush=True
                )


if __name__ == "__main__":
    main()
