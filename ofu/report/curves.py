"""Figures over time, computed from the running totals in metrics.csv."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ofu.report.logs import Columns
from ofu.report.runs import Run

MATRIX_CLASSES = 12


def edges(steps: int, windows: int) -> np.ndarray:
    """Numbers of batches done, from 0 to `steps`, that cut the stream into nearly equal windows."""
    return np.unique(np.linspace(0, max(1, steps), windows + 1).round())


def totals(run: Run, column: str, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mistakes and the labelled images after `at` batches; NaN past the end of the log.

    `column` is a running error. Totals stay exact when only some of the steps are logged.
    """
    log = run.metrics
    images = log.get("labelled", log.get("samples"))
    if images is None or column not in log:
        return np.full(len(at), np.nan), np.full(len(at), np.nan)
    mistakes = np.where(images == 0, 0, (log[column] * images).round())
    known = ~np.isnan(mistakes)
    done = np.r_[0, log["step"][known] + 1]
    return (
        np.interp(at, done, np.r_[0, mistakes[known]], right=np.nan),
        np.interp(at, done, np.r_[0, images[known]], right=np.nan),
    )


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def window_error(run: Run, column: str, at: np.ndarray) -> np.ndarray:
    return ratio(*map(np.diff, totals(run, column, at)))


def recent_accuracy(run: Run, at: np.ndarray, window: int) -> np.ndarray:
    """Over the labelled images among the last `window`, at each of `at`."""
    done, samples = (np.r_[0, column] for column in (run.metrics["step"] + 1, run.metrics["samples"]))
    known = np.isfinite(samples)
    starts = np.interp(np.interp(at, done[known], samples[known]) - window, samples[known], done[known])
    mistakes, images = np.subtract(totals(run, "error", at), totals(run, "error", starts))
    return 1 - ratio(mistakes, images)


def mean_of(curves: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of the curves that have a value at each point."""
    return ratio(np.nansum(curves, 0), np.isfinite(curves).sum(0))


def window_means(steps: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    known = np.isfinite(values) & (steps < at[-1])
    sums, _ = np.histogram(steps[known], at, weights=values[known])
    return ratio(sums, np.histogram(steps[known], at)[0])


def middles(at: np.ndarray) -> np.ndarray:
    return (at[:-1] + at[1:]) / 2


def stretches(run: Run) -> list[tuple[str, float, float]]:
    """Each corruption with the batches at which it starts and ends; nothing if the stream has only one."""
    log = run.metrics
    names = [name for name in run.corruptions if f"accuracy/{name}" in log]
    if len(names) < 2:
        return []
    # A step logs the accuracy of its own corruption only.
    current = np.isfinite([log[f"accuracy/{name}"] for name in names]).argmax(0)
    lasts = np.flatnonzero(np.diff(current, append=-1))
    ends = log["step"][lasts] + 1
    return list(zip((names[k] for k in current[lasts]), np.r_[0, ends[:-1]], ends, strict=True))


def moving_classes(log: Columns, classes: int, most: int) -> list[int]:
    """The logged classes whose true share moves most, or whose estimated share does where that is unknown."""
    prefix = "true_prior" if "true_prior/0" in log else "prior"
    motion = {k: float(np.nanstd(log[f"{prefix}/{k}"])) for k in range(classes) if f"{prefix}/{k}" in log}
    ranked = sorted(motion, key=lambda k: -motion[k])[:most]
    return [k for k in ranked if motion[k] >= motion[ranked[0]] / 2]


def confused_classes(counts: Counter[tuple[int, int]], classes: int, most: int = MATRIX_CLASSES) -> list[int]:
    """Every class if there are few enough, else those in the commonest confusions."""
    if classes <= most:
        return list(range(classes))
    pairs = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair], pair))
    return sorted(list(dict.fromkeys(k for pair in pairs for k in pair))[:most])
