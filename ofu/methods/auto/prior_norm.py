"""Prior-matched normalisation: undo a shift of the images without undoing a shift of the classes."""

import logging
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.engine.records import ExportCheck, current_records
from ofu.engine.step import Step
from ofu.errors import OfuWarning, check_number
from ofu.maths.calibration import Calibration
from ofu.methods.auto.confidence_watch import ALARM, ConfidenceWatch
from ofu.methods.auto.corrections import FILTERING, MATCHING, Corrector, Kind
from ofu.methods.auto.drift import RECENT, Window
from ofu.methods.auto.frames import OUT_OF_RANGE, Frames, FrameSorter, rows_of, study_frames
from ofu.methods.auto.image_watch import ImageWatch
from ofu.methods.auto.layer_match import LayerMatch
from ofu.methods.auto.misfit import Expected
from ofu.methods.auto.progress import Outcome, Progress
from ofu.methods.auto.selection import Selector
from ofu.methods.auto.source_scores import remembered_scores
from ofu.methods.auto.spectrum import Filtered
from ofu.methods.auto.study import study
from ofu.methods.auto.taps import install_taps
from ofu.methods.auto.trial import Judge, study_features
from ofu.monitor import Lesson
from ofu.nn.modes import batch_norms
from ofu.nn.network import Forward, Network, Output
from ofu.nn.state import copied

log = logging.getLogger(__name__)

OLD_STATE = (
    "This state is from an earlier release, and lacks some statistics of the source data. Until it is loaded "
    "with val=, these parts of auto are off: trials of its corrections, the head fitted to the stream, and "
    "the tests for junk and repeated frames."
)
UNSCALED = (
    f"The stream's values are over {OUT_OF_RANGE} times as large as any in val, so nothing is learnt from "
    "them. Are they still from 0 to 255? Scale and normalise the stream as val was."
)
INTERLEAVED = (
    "The stream mixes shifted images with unshifted ones, as when several cameras are interleaved. One "
    "correction cannot suit both. Give each camera its own stream, with ofu.Fleet or stream.separate=true."
)


class _Pending(NamedTuple):
    """The record of a batch under `predict_first`, whose update has yet to run the network."""

    proceed: Forward


class PriorMatchedNorm(Adapter):
    """Maps the stream's statistics onto those that source images would show under the stream's class mix.

    While the images look like some mix of the source classes, and the model is as sure of them, the network
    runs untouched. Otherwise the corrections are tried side by side, and the one whose predictions best fit
    the stream's clusters is used. That may be none. Junk and repeated frames enter no statistic.

    Args:
        window: The images that a correction rests on, if the stream has not changed for so long.
        passes: The most forward passes that a correction gives a batch just after a change, each with the
            class mix that the last one found.
        refresh: Once the window has filled, only one batch in so many is measured.
        spectrum: Whether the images may be filtered.
        layers: Whether each layer's channel moments may be matched.
        predict_first: Predict a batch under the correction that earlier batches gave.
        trial: The most images in a trial of the corrections. With 0, the fullest one is always used.

    Example:
        >>> import ofu
        >>> method = [ofu.callbacks.PriorMatchedNorm(spectrum=False)]
    """

    needs = ("val",)
    alters_model, changes_weights = True, False
    pooling = "repeat"

    def __init__(
        self,
        window: int = 512,
        passes: int = 3,
        refresh: int = 4,
        spectrum: bool = True,
        layers: bool = True,
        predict_first: bool = False,
        trial: int = 256,
    ) -> None:
        check_number("window", window, 1, 1_000_000, whole=True)
        check_number("passes", passes, 1, 100, whole=True)
        check_number("refresh", refresh, 1, whole=True)
        check_number("trial", trial, 0, 4096, whole=True)
        self.refresh, self.predict_first, self.trial = refresh, predict_first, trial
        self.window, self.passes, self.use_spectrum, self.use_layers = window, passes, spectrum, layers

    def start(self) -> None:
        context = self.context
        name = f"prior-matched statistics {self.use_layers}"
        source = context.remember(name, lambda: study(context, self.use_layers))
        self.watch = ImageWatch(source["inputs"])
        self.layers = (
            None if source["layers"] is None else LayerMatch(source["layers"], context.network.model)
        )
        self.corrector = Corrector(
            self.watch, self.layers, source["counts"], context.source_prior, self.passes
        )
        self.progress = Progress.at_start(Window.empty(self.watch.frame), self.corrector.begin(Kind.NONE))
        self._warned: set[str] = set()
        kinds = [Kind.NONE, *([Kind.LAYERS] if self.layers else [])]
        if self.use_spectrum and self.watch.spectra is not None:
            kinds.append(Kind.FILTER_AND_LAYERS if self.layers else Kind.FILTER)
        frames = confidence = judge = None
        if (scores := remembered_scores(context)) is not None:
            calibration = Calibration(*scores[0])
            confidence = ConfidenceWatch(calibration, Expected(*scores[2]))
        if context.can_remember("frames"):
            frames = context.remember("frames", lambda: study_frames(context))
            features = context.remember(
                "class Gaussians", lambda: study_features(context.held_out(), calibration)
            )
            batch_norm = bool(batch_norms(context.network.model))
            judge = Judge(features, calibration, self.corrector.prior, batch_norm) if self.trial else None
        else:
            self._warn(OLD_STATE)
        if judge is None:  # Only a trial runs the frozen model beside a correction, and so ends an alarm.
            confidence = None
        self.judges_itself = judge is not None
        self.sorter = FrameSorter(frames, source["inputs"]["largest"])
        self.selector = Selector(
            context, self.corrector, kinds, confidence, judge, self.window, self.refresh, self.trial
        )

    def install(self, undo: ExitStack) -> None:
        if self.layers:
            install_taps(self.context.network.model, self.layers.names, undo)

    # Predicting

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        records, now = current_records(), self.progress
        if exporting := records.get(ExportCheck) is not None:
            frames, keyframes = Frames(list(range(len(x))), [], []), now.keyframes
        else:
            frames, keyframes = self.sorter(x, now.keyframes)
        now = now._replace(keyframes=keyframes, shape=list(x.shape[2:]))
        if self.predict_first or exporting:
            records.put(_Pending(proceed))
            outcome, done = Outcome(now, frames), None
        else:
            outcome, done = self.selector.follow(now, frames, x, proceed)
        records.put(outcome)
        records.put(frames)
        return self._assemble(outcome, x, done, proceed)

    @property
    def removes_bias(self) -> bool:
        return self.removes_bias_at(self.progress)

    def removes_bias_at(self, now: Progress) -> bool:
        """Whether a correction is at work, deep enough to remove most of a shift's bias toward classes."""
        return now.in_use.kind in MATCHING and self.layers is not None and len(self.layers.names) > 1

    def _assemble(self, outcome: Outcome, x: Tensor, fresh: Output | None, proceed: Forward) -> Output:
        """The output for every row, given that for the `fresh` ones if it is known."""
        frames, correction = outcome.frames, outcome.after.in_use
        if fresh is not None and len(fresh.logits) == len(x):
            return fresh
        if fresh is None and correction.kind == Kind.NONE:
            return proceed(x)
        parts = [] if fresh is None else [(frames.fresh, fresh)]
        if held := frames.repeats if fresh is not None else sorted(frames.fresh + frames.repeats):
            parts.append((held, self.corrector.held(correction, rows_of(x, held), None, proceed)))
        if frames.junk:
            parts.append((frames.junk, proceed(x[frames.junk])))
        order = torch.tensor([row for rows, _ in parts for row in rows]).argsort().tolist()
        return Output(
            *(torch.cat(column)[order] for column in zip(*(part for _, part in parts), strict=True))
        )

    def has_altered(self, step: Step) -> bool:
        return self.feature_space(step) != Kind.NONE

    def feature_space(self, step: Step) -> int:
        outcome = step.records.get(Outcome)
        return (self.progress if outcome is None else outcome.after).in_use.kind

    # Updating

    def observe(self, step: Step) -> None:
        outcome = step.records.get(Outcome)
        assert outcome is not None
        if (pending := step.records.get(_Pending)) is not None:
            outcome, output = self.selector.follow(
                outcome.after, outcome.frames, step.inputs, pending.proceed
            )
            if output is not None and len(output.logits) > len(outcome.frames.fresh):
                output = Output(*(part[outcome.frames.fresh] for part in output))
            step.records.put(outcome._replace(fresh_output=output))
        before, self.progress, frames = self.progress, outcome.after, outcome.frames
        strays = before.strays + frames.out_of_range if frames.out_of_range == len(step.raw) else 0
        self.progress = self.progress._replace(strays=strays)
        if self.progress.in_use.kind != before.in_use.kind:
            log.debug(
                "From batch %d, the correction is %s.",
                self.context.clock,
                Kind(self.progress.in_use.kind).name,
            )
        if strays >= 8:
            self._warn(UNSCALED)
        due = self.context.clock % max(1, RECENT // len(step.raw)) == 0
        if due and self.progress.shifted and self.progress.seen.mixes_sources(self.watch.frame):
            self._warn(INTERLEAVED)

    def labelled(self, lesson: Lesson) -> None:
        self.progress = self.selector.labelled(self.progress, lesson)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, OfuWarning, stacklevel=2)

    def signals(self) -> dict[str, Tensor | float]:
        now = self.progress
        shift = max(
            now.distance, 1 + now.doubt / ALARM if now.alarmed else 0, OUT_OF_RANGE * (now.strays > 0)
        )
        return {"image_shift": shift, "correction": now.in_use.kind, "correction_window": now.in_use.size}

    # Keeping

    def export(self, network: Network) -> None:
        now = self.progress.in_use
        if self.layers and now.kind in MATCHING:
            self.layers.fold(network.model, now.moments[2:])
        if now.kind in FILTERING and now.design:
            shape = self.progress.shape or [32, 32]  # A state of format 1 does not say.
            network.model = Filtered(network.model, now.design[0], now.design[1], self.watch.axes, shape)

    def state(self) -> dict[str, Any]:
        return dict(copied(self.progress._asdict()))

    def load_state(self, state: dict[str, Any]) -> None:
        state = copied(state, self.context.device)
        if "entrants" in state:
            self.progress = Progress.from_saved(state)
        else:
            self.progress = Progress.from_format_1(state, self.selector.kinds[-1], self.corrector)

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        shifted = state["shifted"] if "entrants" in state else state["size"]
        return ["the correction of shifted images, which is measured anew"] if shifted else []
