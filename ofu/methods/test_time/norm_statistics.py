"""The choice of normalisation statistics, which the test-time methods share."""

import logging
from contextlib import ExitStack

from torch import Tensor, nn

from ofu.engine.adapter import Adapter
from ofu.engine.context import Context
from ofu.engine.step import Step
from ofu.errors import OfuError, check_choice, check_number
from ofu.nn.iabn import ALPHA
from ofu.nn.modes import batch_norms
from ofu.nn.network import Forward, Network, Output
from ofu.nn.statistics import Rule, accepting_rules, own_rule, rule_for, using_rule

log = logging.getLogger(__name__)


def named_rule(norm: str, alpha: float, prefix: str = "") -> Rule:
    rules = {"frozen": Rule(), "batch": Rule(batch=True), "iabn": Rule(alpha=alpha)}
    check_choice(f"{prefix}norm", norm, rules)
    check_number(f"{prefix}alpha", alpha)
    return rules[norm]


class NormStatistics(Adapter):
    """Chooses the statistics that BatchNorm uses in the method's own pass. Its buffers stay as they are.

    Batch statistics are from [Schneider et al.](https://arxiv.org/abs/2006.16971), and instance-aware
    BatchNorm (IABN) is from [NOTE](https://arxiv.org/abs/2208.05117).

    Args:
        norm: "batch" for the batch's own statistics, "iabn", or "frozen" for those stored in training.
        alpha: With IABN, the standard errors by which an image's statistics must differ before they count.
        required: Whether to refuse a model without BatchNorm.

    Example:
        ```python
        adapter = ofu.Online(model, "bn", norm="iabn")
        ```
    """

    changes_weights = False

    def __init__(self, norm: str = "batch", alpha: float = ALPHA, required: bool = True) -> None:
        self.rule, self.norm, self.required = named_rule(norm, alpha), norm, required
        self.alters_model = norm != "frozen"
        self.pooling = "split" if norm == "frozen" else "repeat"

    def check(self, model: nn.Module) -> None:
        if self.required and self.alters_model and not batch_norms(model):
            raise OfuError(
                f"norm={self.norm} replaces BatchNorm's running statistics, and this model has none. Use "
                "tent or eata for GroupNorm and LayerNorm; lame with norm=frozen, or flhftl, for any model."
            )

    def start(self) -> None:
        self.layers = batch_norms(self.context.network.model) if self.alters_model else []

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(accepting_rules(self.layers))

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        with using_rule(self.layers, self.rule):
            return proceed(x)

    def observe(self, step: Step) -> None:
        # Only at the first batch: a short last one is no mistake.
        if self.rule.batch and self.layers and len(step.inputs) == 1 and not self.context.clock:
            log.warning("Batch statistics from one image erase its class. Use larger batches, or norm=iabn.")

    def export(self, network: Network) -> None:
        if all(rule_for(layer, self.rule) == own_rule(layer) for layer in self.layers):
            return
        if self.rule.batch:
            raise OfuError(
                "Cannot export: each batch is normalised by its own statistics, which no weights can hold. "
                "With norm=frozen, tent and eata do export."
            )
        raise OfuError(
            "Cannot export: these weights would predict differently in plain BatchNorm layers. Train with "
            "model.iabn=true, or call ofu.nn.iabn.convert_to_iabn(model) before adapting, at the same alpha."
        )


def method_rule(context: Context) -> Rule:
    """The rule under which the method predicts."""
    statistics = context.find(NormStatistics)
    return Rule() if statistics is None else statistics.rule


class NetworkWithRule:
    """A network that is always run under one rule: a teacher, a frozen reference, or a second pass."""

    def __init__(self, context: Context, network: Network, rule: Rule) -> None:
        self.context, self.network, self.rule = context, network, rule
        self.layers = batch_norms(network.model)

    def __call__(self, x: Tensor) -> Output:
        with using_rule(self.layers, self.rule):
            return self.context.run(x, self.network)
