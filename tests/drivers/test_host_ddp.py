"""One stream over two processes equals one process at the same total batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ddp_ranks import LENGTHS, METHODS, RUNS, stream
from torch.testing import assert_close

import ofu
import toys
from harness import SIZE, expected, feed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ofu.OfuWarning")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ddp"), Path(__file__).parent
    paths = os.pathsep.join([str(here.parent), str(here.parent.parent)])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, here / "ddp_ranks.py", folder]
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-3000:]
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_every_pooled_method_matches_one_process_however_the_stream_ends(ranks):
    for name, ending in RUNS:
        adapter, x = ofu.Online(toys.model(), val=toys.VAL, **METHODS[name]), stream(LENGTHS[ending])
        wanted = feed(adapter, x.split(SIZE))
        for rank, results in enumerate(ranks):
            logits, prior, ids, _ = results[name, ending]
            assert_close(logits, wanted[rank::2], atol=1e-3, rtol=0, equal_nan=True, msg=f"{name}, {ending}")
            assert_close(prior, adapter.prior, atol=1e-4, rtol=0)
            assert ids == list(range(rank, len(x), 2))[-len(ids) :]
    for rank, results in enumerate(ranks):
        assert_close(results["test"], expected("flhftl")[rank::2], atol=1e-3, rtol=0)
        # The ranks share the network's pass, where rows are independent.
        assert SIZE not in results["flhftl", "short"][3]
        assert SIZE in results["eata, batch statistics", "missing"][3]
