"""The estimators on fixed streams of a ResNet-20's logits, against acmi-lab/OnlineLabelShift's output."""

import numpy as np
import pytest
import torch

import ofu

REFERENCE_ERRORS = {
    "sinusoidal": {"fth": 6.57, "ftfwh": 6.71, "flhftl": 6.62, "rogd": 6.97},
    "bernoulli": {"fth": 6.54, "ftfwh": 6.27, "flhftl": 5.91, "rogd": 8.23},
}


@pytest.fixture(scope="module")
def data(shared):
    with np.load(shared / "reference" / "label-shift-streams.npz") as file:
        return {name: torch.from_numpy(np.asarray(file[name])) for name in file}


def stream(data, shift, method, **options):
    """The marginal that each batch is predicted with, and the error in percent."""
    adapter = ofu.Online(torch.nn.Identity(), method, val=(data["val_logits"], data["val_labels"]), **options)
    marginals, wrong = [], []
    for index in data[f"{shift}_index"].long():
        marginals.append(adapter.prior if method != "source" else torch.zeros(()))
        wrong.append(adapter(data["pool_logits"][index]).argmax(1) != data["pool_labels"][index])
    return torch.stack(marginals), 100 * float(torch.cat(wrong).double().mean())


@pytest.mark.slow
@pytest.mark.parametrize("shift", REFERENCE_ERRORS)
@pytest.mark.parametrize("method", ["fth", "ftfwh"])
def test_marginals_match(data, shift, method):
    marginals, _ = stream(data, shift, method, clip=True, calibration="temperature", floor=0.0)
    torch.testing.assert_close(marginals, data[f"{shift}_{method}"].float(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shift", REFERENCE_ERRORS)
def test_defaults_are_as_good_as_the_reference(data, shift):
    _, frozen = stream(data, shift, "source")
    for method, reference in REFERENCE_ERRORS[shift].items():
        assert stream(data, shift, method)[1] <= min(frozen, reference + 0.2), method
    assert stream(data, shift, "rogd", gradient="differences")[1] <= frozen
