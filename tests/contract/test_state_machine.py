"""Any sequence of calls on a fleet's streams gives what a plain `Online` gives for the calls that count."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import ofu
import toys
from harness import BATCHES, fresh, keywords

names = st.sampled_from(["a", "b"])
batches = st.builds(lambda x, size: x[:size], st.sampled_from(BATCHES), st.sampled_from([24, 1, 0, 7]))


class Streams(RuleBasedStateMachine):
    """A reference only ever learns from batches and labels. It is copied, never saved or reset."""

    def __init__(self, case):
        super().__init__()
        self.case, self.scratch = case, tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.fleet = ofu.Fleet(toys.model(), **keywords(case, max_active=1))
        self.references, self.saved = {name: fresh(case) for name in "ab"}, None

    @rule(name=names, x=batches)
    def call(self, name, x):
        assert torch.equal(self.fleet[name](x), self.references[name](x))

    @rule(name=names, x=batches)
    def predict(self, name, x):
        assert torch.equal(self.fleet[name].predict(x), copy.deepcopy(self.references[name])(x))

    @rule(name=names)
    def review_and_label(self, name):
        todo = self.fleet[name].review(3)
        assert todo == self.references[name].review(3)
        for adapter in (self.fleet[name], self.references[name]):
            adapter.label(todo, [0] * len(todo))

    @rule(name=names)
    def reset(self, name):
        self.fleet[name].reset()
        self.references[name] = fresh(self.case)

    @rule(name=names)
    def save(self, name):
        self.fleet[name].save(self.folder / "stream.ckpt")
        self.saved = copy.deepcopy(self.references[name])

    @precondition(lambda self: self.saved is not None)
    @rule(name=names)
    def load(self, name):
        self.fleet.load_stream(name, self.folder / "stream.ckpt")
        self.references[name] = copy.deepcopy(self.saved)

    @rule()
    def restart(self):
        self.fleet.save(self.folder)
        self.fleet = ofu.Fleet.load(self.folder, toys.model())

    def teardown(self):
        for name, reference in self.references.items():
            assert torch.equal(self.fleet[name](BATCHES[4]), reference(BATCHES[4]))
            assert self.fleet[name].signals == reference.signals
        self.scratch.cleanup()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["auto", "flhftl", "tent-do"])
def test_any_sequence_of_calls(case):
    quick = {"max_examples": 4, "stateful_step_count": 20, "deadline": None}
    seeded = settings(derandomize=True, database=None, suppress_health_check=list(HealthCheck), **quick)
    run_state_machine_as_test(lambda: Streams(case), settings=seeded)
