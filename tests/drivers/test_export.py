"""Exports as ONNX, and the check that every export passes."""

import pytest
import torch
from torch.testing import assert_close

import ofu
import toys
from harness import BATCHES, LABELS, feed, fresh, online

STREAM = torch.cat(BATCHES)


@pytest.mark.slow
def test_onnx_holds_the_whole_correction_at_any_batch_size(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    adapter, path = online("auto", predict_first=True), tmp_path / "adapted.onnx"
    feed(adapter)
    todo = adapter.review(10)
    adapter.label(todo, torch.cat(LABELS)[todo])
    adapter.export(path)
    assert list(tmp_path.iterdir()) == [path]
    session = onnxruntime.InferenceSession(path)
    for x in (STREAM[-1:], STREAM[-37:]):
        (output,) = session.run(None, {"input": x.numpy()})
        assert_close(torch.from_numpy(output), adapter.predict(x), atol=1e-3, rtol=0)
        assert not torch.allclose(torch.from_numpy(output), toys.model()(x), atol=0.1)


def test_onnx_without_its_packages_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("ofu.nn.onnx.find_spec", lambda name: None)
    with pytest.raises(ofu.OfuError, match=r"ofu\[onnx\]"):
        fresh("fth").export(tmp_path / "adapted.onnx")


@pytest.mark.parametrize("val", [None, toys.VAL], ids=["on noise", "on val"])
def test_an_export_that_predicts_otherwise_is_refused_and_writes_nothing(val, tmp_path):
    class Slips(ofu.Adapter):
        def export(self, network):
            network.head.bias[0] += 0.2

    adapter = ofu.Online(toys.model(), [Slips()], val=val)
    adapter(BATCHES[0])
    with pytest.raises(ofu.OfuError, match="does not predict as the adapter does"):
        adapter.export(tmp_path / "adapted.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::ofu.OfuWarning")
def test_a_loaded_state_exports_with_no_source_data_and_no_batch(tmp_path):
    adapter = fresh("flhftl")
    feed(adapter)
    adapter.save(tmp_path / "state.ckpt")
    exported = ofu.Online.load(tmp_path / "state.ckpt", toys.model()).export()
    assert_close(exported(STREAM), adapter.predict(STREAM), atol=1e-4, rtol=0)
