"""Weight files as training scripts and torchvision save them."""

import argparse
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import models

import toys
from ofu import OfuError
from ofu.cli.config.model_options import Blueprint
from ofu.nn.weights import load_weights


def built(name, content, classes, folder, training=False, **args):
    torch.save(content, folder / "w.pt")
    options = {"name": name, "args": args, "iabn": False, "weights": folder / "w.pt"}
    return Blueprint.of(options, 3, None, pretrained=False).build(classes, 3, training=training)[0].eval()


@pytest.mark.parametrize("key", ["model_state", "model", "weights", "G"])
def test_a_training_scripts_checkpoint_loads(key, tmp_path):
    model = toys.model()
    others = {"best": np.float64(0.8), "args": argparse.Namespace(lr=0.1), "loss": torch.tensor(0.3)}
    others["optimiser"] = torch.optim.Adam(model.parameters()).state_dict()
    found = built("toys:network", {key: model.state_dict(), **others}, 3, tmp_path)
    assert_close(found.state_dict(), model.state_dict())


def test_two_state_dicts_under_unknown_keys_are_not_chosen_between():
    weights = toys.model().state_dict()
    with pytest.raises(OfuError, match="under student, teacher"):
        load_weights(toys.network(), {"student": weights, "teacher": weights}, "w.pt")


@pytest.mark.parametrize("head", [{}, {"8.weight": torch.ones(1000, 72), "8.bias": torch.ones(1000)}])
def test_only_training_may_start_a_new_head(head, tmp_path):
    weights = toys.model()[:8].state_dict() | head
    assert_close(
        built("toys:network", weights, 3, tmp_path, True)[:8].state_dict(), toys.model()[:8].state_dict()
    )
    with pytest.raises(OfuError, match=r"8\.weight"):
        built("toys:network", weights, 3, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("googlenet", 32), ("inception_v3", 75)])
def test_inception_weights_run_as_in_torchvision(name, side, tmp_path):
    weights = models.get_model(name, init_weights=False).state_dict()
    with mock.patch("torchvision.models._api.load_state_dict_from_url", return_value=weights):
        theirs = models.get_model(name, weights="DEFAULT").eval()
    x, seen = torch.rand(1, 3, side, side), []
    for model in (
        theirs,
        built(name, weights, 1000, tmp_path),
        built(name, theirs.state_dict(), 1000, tmp_path),
    ):
        next(model.children()).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        assert_close(model(x), theirs(x))
    assert not torch.equal(seen[0], x)
    assert all(torch.equal(first_input, seen[0]) for first_input in seen)


def test_densenets_old_names_load():
    theirs, ours = (models.DenseNet(4, (2, 2), 8, num_classes=3) for _ in range(2))
    old = {re.sub(r"(layer\d\.(norm|conv))(\d)", r"\1.\3", k): v for k, v in theirs.state_dict().items()}
    assert "features.denseblock1.denselayer1.norm.1.weight" in old
    load_weights(ours, old, "w.pt")
    assert_close(ours.state_dict(), theirs.state_dict())


def test_mnasnet_loads():
    theirs, ours = (models.MNASNet(0.1, num_classes=3) for _ in range(2))
    load_weights(ours, dict(theirs.state_dict()), "w.pt")
    assert_close(ours.state_dict(), theirs.state_dict())
