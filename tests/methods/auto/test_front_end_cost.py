"""The shortcuts that make a step cheap give what the long way does."""

import copy
import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ofu
import toys
from ofu.callbacks import PriorMatchedNorm
from ofu.inputs import junk, repeats
from ofu.methods.auto.frames import Frames, FrameSorter
from ofu.methods.auto.layer_match import LayerMatch


class Operations(TorchDispatchMode):
    """Counts the operations that a GPU would launch a kernel for, which views are not."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, list | tuple) and result else result
        given = args[0] if args and isinstance(args[0], torch.Tensor) else None
        # A cast is declared as a view, since it may return its argument.
        self.count += not operation.is_view or (given is not None and first.dtype != given.dtype)
        return result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ofu.OfuWarning")
def test_a_measuring_step_of_a_resnet_50_has_under_900_operations():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torchvision.models.resnet50(num_classes=3).eval()
    x, y = toys.labelled(112, seed=1)
    adapter = ofu.Online(model, val=(x[:24], y[:24]), trial=0, refresh=1, channels_last=False)
    shifted = 0.15 * x[24:] + 0.9
    adapter(shifted[:72])
    counts = []
    for part in shifted[72:].split(4):
        measured = adapter.signals["correction_window"]
        with Operations() as operations:
            adapter(part)
        assert adapter.signals["correction"] == 2 and adapter.signals["correction_window"] > measured
        counts.append(operations.count)
    assert 174 + 3 * 53 < sorted(counts)[1] < 900  # The rest of the method does more in some steps.


def test_fingerprints_are_those_of_the_whole_fourier_transform():
    """Saved states hold fingerprints, so the order of the frequencies matters too."""
    grey = torch.rand(5, 32, 32, generator=torch.Generator().manual_seed(0))
    window = torch.hann_window(34, periodic=False)[1:-1].sqrt()
    spectra = torch.fft.rfft2((grey - grey.mean((1, 2), keepdim=True)) * window * window[:, None])
    radii = 32 * torch.fft.fftfreq(32)[:, None].hypot(torch.fft.rfftfreq(32))
    pattern = spectra[:, (radii >= 2) & (radii <= 10)].abs() @ repeats._layout()[-1]
    typical = pattern.abs().quantile(0.5, 1, keepdim=True, interpolation="higher")
    wanted = nn.functional.normalize((pattern / (1.5 * typical)).tanh())
    torch.testing.assert_close(repeats.fingerprints(grey), wanted, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("error")
def test_each_kind_of_frame_is_sorted_and_extreme_values_raise_no_warning():
    draws = torch.Generator().manual_seed(0)
    x = nn.functional.interpolate(torch.rand(9, 3, 8, 8, generator=draws), size=(40, 64), mode="bicubic")
    x[1], x[2], x[3] = 0.3, torch.rand(3, 40, 64, generator=draws), x[0]
    x[4] *= 1e30
    x[5, 0, 0, 0], x[6, 0, 0, 0], x[7, 0, 0, 0] = -1e3, torch.inf, torch.nan
    kinds = junk.blank_and_static(junk.thumbnails(x[:4], junk.SIDE))
    assert kinds.nonzero().tolist() == [[0, 1], [1, 2]]

    def frames(x, blank=True, static=True):
        return FrameSorter({"junk": torch.tensor([blank, static]), "same scene": 0.85}, 1)(x, [])[0]

    assert frames(x) == Frames([0, 7, 8], [3], [1, 2, 4, 5, 6], 3)
    assert frames(x[:4], blank=False) == Frames([0, 1], [3], [2])
    assert frames(x[:4], static=False) == Frames([0, 2], [3], [1])
    assert frames(x[5:6]) == Frames([], [], [0], 1)


def test_a_settled_window_is_refreshed_as_it_would_be_measured(monkeypatch):
    x = 0.15 * toys.labelled(320, seed=3)[0] + 0.9

    def probabilities():
        adapter = ofu.Online(toys.model(), [PriorMatchedNorm(trial=0, refresh=1)], val=toys.VAL)
        return torch.cat([adapter(part) for part in x.split(8)]).softmax(1)

    quick = probabilities()
    monkeypatch.setattr(LayerMatch, "refresh", LayerMatch.measure)
    assert 0 < (quick - probabilities()).abs().mean() < 0.003


def test_a_change_is_noticed_among_single_images_though_not_all_are_watched():
    adapter, x = ofu.Online(toys.model(), [PriorMatchedNorm()], val=toys.VAL), toys.labelled(120, seed=3)[0]
    for image in x[:101].split(1):
        adapter(image)
    assert adapter.signals["image_shift"] < 1
    for image in x[101:117].split(1):
        adapter(0.15 * image + 0.9)
    assert adapter.signals["image_shift"] > 1


def test_large_convolutions_give_the_models_own_output_and_leave_it_copyable():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        wide = nn.Conv2d(128, 256, 3, stride=2, padding=2, dilation=2, groups=2)
        model = nn.Sequential(nn.Conv2d(3, 128, 1), wide, nn.Flatten(), nn.Linear(4096, 3)).eval()
    adapter, x = ofu.Online(model, [PriorMatchedNorm()], channels_last=True), toys.VAL[0][:5]
    for part in x[:1], x[1:]:
        torch.testing.assert_close(adapter(part), model(part), atol=1e-5, rtol=1e-4)
    changed = copy.deepcopy(adapter.model)
    changed[1].weight.zero_()
    torch.testing.assert_close(changed(x)[0], changed(x)[1])
    torch.testing.assert_close(pickle.loads(pickle.dumps(adapter)).predict(x), adapter.predict(x))
