"""Making a stream's monitor, and showing it each batch that has been answered."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ofu.engine.adapter import Adapter
from ofu.engine.context import Context
from ofu.engine.prediction import Prediction
from ofu.errors import OfuError, OfuWarning
from ofu.inputs.rows import spread
from ofu.monitor import Alert, Monitor, Reference, Served

REFERENCE = "monitor reference"


def make_monitor(
    context: Context, adapters: Sequence[Adapter], on_alert: Callable[[Alert], object] | None
) -> Monitor:
    setup, uses_val = context.setup, any("val" in adapter.needs for adapter in adapters)
    reference = _reference(context)
    monitor = Monitor(
        context.classes,
        reference,
        source_prior=None if reference is None else context.source_prior,
        device=context.device,
        names=setup.classes,
        label_memory=setup.label_memory,
        seed=setup.seed,
        on_alert=on_alert,
        calibrated=uses_val,
        calibrates=any(adapter.calibrated_by_monitor for adapter in adapters),
        teaches=bool(adapters),
    )
    monitor.may_wait = setup.finite_check(context.device) != "mask" and monitor.may_wait
    return monitor


def _reference(context: Context) -> Reference | None:
    """A method that has no use for `val` runs even if that is faulty, though with no estimate of accuracy."""

    def fit() -> dict[str, Any]:
        some = (x for x, _ in context.batches("val", context.sample("val", 256)))
        return Reference.fit(*context.held_out(), context.source_prior, some)

    if not context.can_remember(REFERENCE) or REFERENCE in context.shared.checked:
        return None
    try:
        return Reference(**context.remember(REFERENCE, fit))
    except OfuError as error:
        context.shared.checked.add(REFERENCE)
        warnings.warn(f"Accuracy cannot be estimated without labels. {error}", OfuWarning, stacklevel=2)
        return None


def served(prediction: Prediction) -> Served:
    """A prediction as the monitor takes it, with a row for every input in each tensor."""
    step, rows, inputs = prediction.step, prediction.rows, prediction.inputs
    assert inputs is not None
    features, raw, proposed = None, prediction.raw, prediction.logits
    if step is not None:
        features, raw, proposed = step.features.detach(), step.raw.detach(), step.logits
        if rows is not None:
            features, raw, proposed = (spread(part, rows) for part in (features, raw, proposed))
    return Served(
        inputs,
        features,
        raw,
        proposed,
        prediction.logits,
        prediction.frozen,
        prediction.space,
        prediction.frozen_features,
        len(inputs) - (0 if step is None else len(step.logits)),
    )
