"""The test-time methods, which need no labelled source data, each with or without ODS."""

from collections.abc import Callable

from ofu.engine.adapter import Adapter
from ofu.errors import check_choice
from ofu.methods.label_shift import recipes as label_shift
from ofu.methods.label_shift.recipes import Recipe
from ofu.methods.test_time.cotta import CoTTA
from ofu.methods.test_time.eata import EATA
from ofu.methods.test_time.lame import LAME
from ofu.methods.test_time.laplacian import Laplacian
from ofu.methods.test_time.norm_statistics import NormStatistics
from ofu.methods.test_time.note import NOTE
from ofu.methods.test_time.ods import DistributionTracker, PredictionOptimiser, WeightedLoss
from ofu.methods.test_time.roid import ROID, BatchPrior
from ofu.methods.test_time.rotta import RoTTA
from ofu.methods.test_time.sar import SAR
from ofu.methods.test_time.t3a import T3A
from ofu.methods.test_time.tent import Tent
from ofu.methods.test_time.tribe import TRIBE
from ofu.options import Options


def ods(options: Options) -> list[Adapter]:
    """The parts of ODS that `ods` and its three switches ask for."""
    kind = options.get("ods", "none")
    check_choice("ods", kind, ("none", "so", "do"))
    if kind == "none":
        return []
    parts = {
        "ods_tracker": options.make(
            DistributionTracker, options.make(Laplacian, prefix="ods_"), prefix="ods_"
        ),
        "ods_loss": options.make(WeightedLoss, prefix="ods_"),
        "ods_optimiser": PredictionOptimiser(kind),
    }
    chosen = {switch: part for switch, part in parts.items() if options.get(switch, True)}
    # Without the tracker, the other two have no estimate to act on.
    return list(chosen.values()) if "ods_tracker" in chosen else []


def under_ods(base: Recipe) -> Recipe:
    return lambda options: base(options) + ods(options)


def _lame(options: Options) -> Adapter:
    return LAME(options.make(Laplacian))


def recipe(
    norm: str | None,
    learner: Callable[..., Adapter] | None = None,
    refiner: Callable[[Options], Adapter] | None = None,
) -> Recipe:
    """Statistics, then an update of the weights, then a correction of the prediction, then ODS.

    `norm` is the default choice of statistics, or None for a learner that keeps its own.
    """

    def compose(options: Options) -> list[Adapter]:
        parts: list[Adapter] = []
        if norm is not None:
            parts.append(options.make(NormStatistics, defaults={"norm": norm}, required=learner is None))
        if learner is not None:
            parts.append(options.make(learner))
        if refiner is not None:
            parts.append(refiner(options))
        return parts

    return under_ods(compose)


RECIPES: dict[str, Recipe] = {
    # Of the other methods only this one takes ODS: the rest correct for the class mix already.
    "source": under_ods(label_shift.RECIPES["source"]),
    "bn": recipe("batch"),
    "tent": recipe("batch", Tent),
    "eata": recipe("batch", EATA),
    "lame": recipe("frozen", refiner=_lame),
    "cotta": recipe("batch", CoTTA),
    "note": recipe("iabn", NOTE),
    "note_lame": recipe("iabn", NOTE, _lame),
    "sar": recipe("batch", SAR),
    "rotta": recipe(None, RoTTA),
    "roid": recipe("batch", ROID, lambda options: options.make(BatchPrior)),
    "tribe": recipe(None, TRIBE),
    "t3a": recipe("frozen", refiner=lambda options: options.make(T3A)),
}
