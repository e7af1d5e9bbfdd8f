"""Several threads on one stream, and on several."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ofu
import toys
from harness import BATCHES, expected, feed, fresh, keywords

KINDS = ["auto", "tracker", "tent-do", "note"]


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_threads(work, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, items))


@pytest.mark.parametrize("case", KINDS)
def test_eight_threads_on_one_stream_give_the_results_of_some_serial_order(case):
    adapter, serial = fresh(case), fresh(case)

    def call_and_predict(x):
        adapter.predict(1 - x)
        return adapter(x)

    waiting = list(zip(BATCHES, in_threads(call_and_predict, BATCHES), strict=True))

    def explains(waiting):
        """Whether the batches that are left can be put in an order that gives their logits."""
        state = serial.state_dict()
        for index, (x, logits) in enumerate(waiting):
            if torch.equal(serial.predict(x), logits) and torch.equal(serial(x), logits):
                if explains(waiting[:index] + waiting[index + 1 :]):
                    return True
                serial.load_state_dict(state)
        return not waiting and torch.equal(serial.prior, adapter.prior)

    assert explains(waiting)


@pytest.mark.parametrize("max_active", [None, 3])
@pytest.mark.parametrize("case", KINDS)
def test_eight_threads_on_eight_streams(case, max_active):
    fleet = ofu.Fleet(toys.model(), **keywords(case, max_active=max_active))
    for logits in in_threads(lambda name: feed(fleet[name], BATCHES[:5]), range(8)):
        assert torch.equal(logits, expected(case)[: len(logits)])
    assert len(fleet.active) <= (max_active or 8)


@pytest.mark.parametrize("case", ["flhftl", "tent"])
def test_predictions_and_other_streams_run_side_by_side(case):
    """Each pass waits inside the model for another, so passes that took turns would time out."""
    model, meeting = toys.model(), []

    def meet(*_):
        for barrier in meeting:
            barrier.wait(10)

    model[1].register_forward_pre_hook(meet)
    fleet = ofu.Fleet(model, **keywords(case))
    for name in "ab":
        feed(fleet[name], BATCHES[:2])
    alone = [fleet["a"].predict(x) for x in BATCHES[2:4]]
    meeting.append(threading.Barrier(2))
    assert all(map(torch.equal, in_threads(fleet["a"].predict, BATCHES[2:4]), alone))
    assert all(torch.equal(z, alone[0]) for z in in_threads(lambda name: fleet[name](BATCHES[2]), "ab"))
