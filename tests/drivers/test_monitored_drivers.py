"""Ids, review, late labels and alerts reach the monitor under every driver, and travel with the state."""

import pytest
import torch
from torch.testing import assert_close

import harness
import ofu
import toys
from harness import BATCHES, LABELS, SIZE, Host, expected, feed, fresh, keywords, loader, online

TRUTH = torch.cat(LABELS)


def test_ids_count_rows_or_are_given_and_bad_ones_change_nothing():
    adapter = fresh("flhftl")
    assert adapter.last is None
    bad = BATCHES[0].index_fill(0, torch.tensor(3), torch.nan)
    with pytest.warns(ofu.OfuWarning, match="NaN"):
        adapter(bad)
    assert adapter.last.ids == list(range(SIZE))
    assert adapter.last.unfamiliar[3]
    names, before = [f"frame {i}" for i in range(SIZE)], adapter.prior
    with pytest.raises(ofu.OfuError, match="ids"):
        adapter(BATCHES[1], ids=names[1:])
    assert torch.equal(adapter.prior, before)
    adapter(BATCHES[1], ids=names)
    adapter.predict(BATCHES[2])
    assert adapter.last.ids == names
    assert adapter.label([0, "frame 2", "never seen"], [0, 1, 2]).counts()["accepted"] == 2


def reviewed(adapter):
    todo = adapter.review(20)
    assert adapter.label(todo, TRUTH[todo]).accepted == 20


@pytest.mark.parametrize("case", ["flhftl", "tent", "auto"])
def test_labels_teach_alike_in_online_a_fleet_and_a_host_and_after_loading(case, tmp_path):
    adapter, fleet = fresh(case), ofu.Fleet(toys.model(), **keywords(case, max_active=1))
    host, callbacks = Host(), ofu.make_callbacks(**keywords(case))
    feed(adapter, BATCHES[:4]), feed(fleet["a"], BATCHES[:4]), fleet["b"](BATCHES[0])
    harness.predicted(host, callbacks, BATCHES[:4])
    for driver in (adapter, fleet["a"], callbacks[0]):
        assert driver.last.ids == list(range(3 * SIZE, 4 * SIZE))
        reviewed(driver)
    adapter.save(tmp_path / "state.ckpt")
    resumed = ofu.Online.load(tmp_path / "state.ckpt", toys.model())
    fleet.park("a")
    logits = feed(adapter, BATCHES[4:])
    assert not torch.equal(logits, expected(case)[4 * SIZE :])
    assert torch.equal(feed(resumed, BATCHES[4:]), logits)
    assert torch.equal(feed(fleet["a"], BATCHES[4:]), logits)
    assert torch.equal(harness.predicted(host, callbacks, BATCHES[4:]), logits)
    assert resumed.signals == adapter.signals == fleet["a"].signals == callbacks[0].signals
    assert adapter.signals["labels"] == 20


def test_an_export_holds_what_labels_have_taught(tmp_path):
    adapter = fresh("flhftl")
    feed(adapter)
    reviewed(adapter)
    assert_close(adapter.export()(BATCHES[0]), adapter.predict(BATCHES[0]), atol=1e-4, rtol=0)
    with pytest.raises(ofu.OfuError, match=r"weights alone.*\.onnx"):
        adapter.export(tmp_path / "adapted.pt")
    assert not list(tmp_path.iterdir())


def test_a_host_names_its_images():
    callbacks = ofu.make_callbacks("source", ids=lambda batch: batch["name"])
    harness.trainer(*callbacks).predict(Host(), loader([{"image": BATCHES[0][:2], "name": ["a", "b"]}]))
    assert callbacks[0].last.ids == ["a", "b"]


def test_a_fleets_alert_names_its_stream_and_the_callback_may_read_that():
    def note(alert):
        heard.append((alert.stream, alert.kind, fleet[alert.stream].signals["unfamiliar"]))

    heard, fleet = [], ofu.Fleet(toys.model(), "flhftl", val=toys.VAL, on_alert=note)
    for x in BATCHES * 2:
        fleet["working"](x), fleet["covered"](0 * x)
    assert ("covered", "junk_flood", 1) in heard
    assert ("working", "junk_flood") not in [record[:2] for record in heard]


def test_faulty_val_does_not_stop_a_method_that_has_no_use_for_it():
    with pytest.warns(ofu.OfuWarning, match="Accuracy cannot be estimated.*labels from 1 to 3"):
        adapter = online("tent", val=(toys.VAL[0], toys.VAL[1] + 1))
    assert torch.equal(feed(adapter), expected("tent"))
    assert "accuracy" not in adapter.signals
