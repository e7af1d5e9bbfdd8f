"""Take `auto` apart, one piece at a time.

    python benchmarks/auto_ablation.py cifar10=runs/c10/model.ckpt fashion=runs/fashion/model.ckpt

Each model reads the 15 corruptions at severity 5 in batches of 64: once with one class ten times as likely as
each other one, and once with balanced classes. Errors go to results/auto_ablation.json, in percent.
"""

from pathlib import Path

from auto_common import error, parser, predictions, record, trained_task
from ofu.callbacks import CautiousReweight, PriorMatchedNorm, Reweight
from ofu.engine.adapter import Adapter
from ofu.estimators import LikelihoodTracker


class Unpulled(PriorMatchedNorm):
    PULL = 0.0


def variants() -> dict[str, list[Adapter]]:
    norms = {
        "auto": PriorMatchedNorm(),
        "no spectrum": PriorMatchedNorm(spectrum=False),
        "no layers": PriorMatchedNorm(layers=False),
        "neither": PriorMatchedNorm(spectrum=False, layers=False),
        "one pass": PriorMatchedNorm(passes=1),
        "no pull": Unpulled(),
    }
    return {name: [norm, CautiousReweight(LikelihoodTracker())] for name, norm in norms.items()} | {
        "no caution": [PriorMatchedNorm(), Reweight(LikelihoodTracker(), floor=0.01)],
        "no tracker": [PriorMatchedNorm()],
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("models", nargs="+", help="NAME=CHECKPOINT")
    arguments.add_argument("--each", type=int, default=192, help="images of each corruption")
    arguments.add_argument("--seed", type=int, default=0)
    given = arguments.parse_args()
    for model in given.models:
        name, _, ckpt = model.partition("=")
        task = trained_task(Path(ckpt)).with_less_val(1000)
        adapters = {variant: task.online(parts) for variant, parts in variants().items()}
        for kind, shift in ("skewed", "open_world"), ("balanced", "none"):
            x, y = task.open_world(shift, given.each, given.seed)
            errors = {"frozen": error(predictions(task.model, x, 64), y)}
            for variant, adapter in adapters.items():
                adapter.reset()
                errors[variant] = error(predictions(adapter, x, 64), y)
            record("auto_ablation", f"{name} {kind}", errors)


if __name__ == "__main__":
    main()
