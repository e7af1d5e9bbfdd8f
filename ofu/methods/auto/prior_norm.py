"""Prior-matched normalisation: undo a shift of the images without undoing a shift of the classes."""

import logging
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.core.records import Screened
from ofu.core.reference import OUT_OF_RANGE
from ofu.engine.adapter import Adapter
from ofu.engine.records import ExportCheck, current_records
from ofu.engine.step import Step
from ofu.errors import OfuWarning, check_number
from ofu.inputs.junk import is_image
from ofu.maths.calibration import Calibration
from ofu.methods.auto.confidence_watch import ALARM, ConfidenceWatch
from ofu.methods.auto.corrections import FILTERING, MATCHING, TONING, Corrector, ImageCorrection, Kind
from ofu.methods.auto.drift import CHANGE_SPAN, Window
from ofu.methods.auto.frames import Frames, FrameSorter, study_frames
from ofu.methods.auto.image_watch import ImageWatch
from ofu.methods.auto.layer_match import LayerMatch
from ofu.methods.auto.migrations import migrated
from ofu.methods.auto.passes import Passes, joined, offered
from ofu.methods.auto.prepacked import install_prepacked, prepacked
from ofu.methods.auto.progress import Proposal, ShiftState
from ofu.methods.auto.selection import Selector
from ofu.methods.auto.source_scores import remembered_scores
from ofu.methods.auto.spectrum import Filtered
from ofu.methods.auto.study import study
from ofu.methods.auto.taps import install_taps
from ofu.methods.auto.tone import Toned
from ofu.methods.auto.trial import Candidate, Judge, study_features
from ofu.nn.network import Forward, Network, Output
from ofu.nn.state import copied

log = logging.getLogger(__name__)

OLD_STATE = (
    "This state is from an earlier release, and lacks some statistics of the source data. Until it is loaded "
    "with val=, these parts of auto are off: trials of its corrections, and "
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

    passes: Passes


class _Sorted(NamedTuple):
    """The record of a batch's rows, and of the keyframes after it."""

    frames: Frames
    keyframes: list[Tensor]


def _screened(frames: Frames, comparable: list[Output] | None, own: int) -> Screened:
    """After a change, `comparable` has the outputs since then. The last `own` rows are this batch's."""
    if comparable is None:
        return Screened(frames.fresh, frames.junk)
    features, logits = joined(comparable)
    count = len(logits) - own
    return Screened(frames.fresh, frames.junk, True, (features[:count], logits[:count]) if count else None)


class PriorMatchedNorm(Adapter):
    """Maps the stream's statistics onto those that source images would show under the stream's class mix.

    While the images look like some mix of the source classes, and the model is as sure of them, the network
    runs untouched. Otherwise the corrections are tried side by side, and the one that best fits the stream's
    clusters and the source's classes is used. That may be none. Junk and repeated frames enter no statistic.

    Without `val` it corrects nothing, and only sets junk and repeated frames aside.

    Args:
        window: The images that a correction rests on, if the stream has not changed for so long.
        passes: The most forward passes that a correction gives a batch just after a change, each with the
            class mix that the last one found.
        refresh: Once the window has filled, only one batch in so many is measured, and only about
            one image in so many is watched if they come singly.
        spectrum: Whether the images themselves may be corrected, by a filter or a tone curve.
        layers: Whether each layer's channel moments may be matched.
        predict_first: Predict a batch under the correction that earlier batches gave.
        trial: The most images in a trial of the corrections. With 0, the fullest one is always used.

    Example:
        >>> import ofu
        >>> method = [ofu.callbacks.PriorMatchedNorm(spectrum=False)]
    """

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
        self.keyframes: list[Tensor] = []
        self.unreported: list[Output] | None = None
        """Under `predict_first`, the outputs since a change that no prediction has shown yet."""
        self.layers: LayerMatch | None = None
        self.sorter, self.judges_itself = FrameSorter.without_val(), True
        self.corrects = False
        if context.can_remember(name):
            source = context.remember(name, lambda: study(context, self.use_layers))
            self.corrects = bool(source) and (bool(source["layers"]) or source["inputs"]["axes"] is not None)
            if self.corrects:
                self._start_correcting(source)

    def _start_correcting(self, source: dict[str, Any]) -> None:
        context = self.context
        self.watch = ImageWatch(source["inputs"])
        self.layers = (
            None if source["layers"] is None else LayerMatch(source["layers"], context.network.model)
        )
        self.corrector = Corrector(
            self.watch, self.layers, source["counts"], context.source_prior, self.passes
        )
        self.progress = ShiftState(
            Window.empty(self.watch.frame), [Candidate(self.corrector.begin(Kind.NONE), [])], []
        )
        self._warned: set[str] = set()
        kinds = [Kind.NONE, *([Kind.LAYERS] if self.layers else [])]
        if self.use_spectrum and self.watch.tones:
            kinds.append(Kind.TONE_AND_LAYERS if self.layers else Kind.TONE)
        if self.use_spectrum and self.watch.spectra is not None:
            kinds.append(Kind.FILTER_AND_LAYERS if self.layers else Kind.FILTER)
        frames = confidence = judge = None
        if (scores := remembered_scores(context)) is not None:
            calibration = Calibration(*scores[0])
            confidence = ConfidenceWatch(calibration, scores[2][0][:, 0])
        if context.can_remember("frames"):
            frames = context.remember("frames", lambda: study_frames(context))
            features = context.remember("class Gaussians", lambda: study_features(context.held_out()))
            judge = Judge(features, calibration, self.corrector.prior) if self.trial else None
        else:
            self._warn(OLD_STATE)
        if judge is None:  # Only a trial runs the frozen model beside a correction, and so ends an alarm.
            confidence = None
        self.judges_itself = judge is not None
        self.sorter = FrameSorter(frames, source["inputs"]["largest"])
        self.selector = Selector(
            self.corrector, kinds, confidence, judge, self.window, self.refresh, self.trial
        )

    def install(self, undo: ExitStack) -> None:
        install_prepacked(self.context, undo)
        if self.layers:
            install_taps(self.context.network.model, self.layers.names, undo)

    # Predicting

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        if not self.corrects and not is_image(x):
            return made[1] if (made := offered()) else proceed(x)
        with prepacked(self.context):
            return self._screen(x, proceed)

    def _screen(self, x: Tensor, proceed: Forward) -> Output:
        records = current_records()
        if exporting := records.get(ExportCheck) is not None:
            frames, keyframes = Frames(list(range(len(x))), [], []), self.keyframes
        else:
            frames, keyframes = self.sorter(x, self.keyframes)
        records.put(_Sorted(frames, keyframes))
        if not self.corrects:
            records.put(Screened(frames.fresh, frames.junk))
            return made[1] if (made := offered()) else proceed(x)
        now, passes = (
            self.progress._replace(shape=list(x.shape[2:])),
            Passes(self.corrector, x, frames, proceed),
        )
        if self.predict_first or exporting:
            records.put(_Pending(passes))
            records.put(_screened(frames, None if exporting else self.unreported, 0))
            proposal, done = Proposal(now, frames), None
        else:
            proposal, done = self.selector.follow(now, passes)
            records.put(_screened(frames, proposal.restart, len(frames.fresh)))
        records.put(proposal)
        return passes.answer(proposal.after.in_use, done)

    def held_for(self, count: int) -> ImageCorrection | None:
        """The correction that the next batch will be predicted under, unless it is to be measured anew."""
        now = self.progress
        return now.in_use if self.predict_first or self.selector.will_hold(now, count) else None

    def pass_for(self, parts: list[tuple[Tensor, ImageCorrection | None]]) -> Output:
        """One pass over the batches of several streams of this model, each under its `held_for`."""
        with prepacked(self.context):
            if not self.corrects:
                return self.context.infer(torch.cat([x for x, _ in parts]))
            held = [(x, correction or self.corrector.begin(Kind.NONE)) for x, correction in parts]
            return self.corrector.held_together(held, self.context.infer)

    def has_altered(self, step: Step) -> bool:
        proposal = step.records.get(Proposal)
        return (
            self.corrects and (self.progress if proposal is None else proposal.after).in_use.kind != Kind.NONE
        )

    # Updating

    def observe(self, step: Step) -> None:
        if (found := step.records.get(_Sorted)) is not None:
            self.keyframes = found.keyframes
        if (proposal := step.records.get(Proposal)) is None:
            return
        if (pending := step.records.get(_Pending)) is not None:
            proposal, _ = self.selector.follow(proposal.after, pending.passes)
            if proposal.frames.fresh:
                self.unreported = proposal.restart
        before, self.progress, frames = self.progress, proposal.after, proposal.frames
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
        due = self.context.clock % max(1, CHANGE_SPAN // len(step.raw)) == 0
        if due and self.progress.shifted and self.progress.seen.mixes_sources(self.watch.frame):
            self._warn(INTERLEAVED)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, OfuWarning, stacklevel=2)

    def signals(self) -> dict[str, Tensor | float]:
        if not self.corrects:
            return {"correction": Kind.NONE, "correction_window": 0}
        now = self.progress
        shift = max(
            now.distance,
            1 + now.lost_confidence / ALARM if now.alarmed else 0,
            OUT_OF_RANGE * (now.strays > 0),
        )
        return {"image_shift": shift, "correction": now.in_use.kind, "correction_window": now.in_use.size}

    # Keeping

    def export(self, network: Network) -> None:
        if not self.corrects:
            return
        now = self.progress.in_use
        if self.layers and now.kind in MATCHING:
            self.layers.fold(network.model, now.moments[2:])
        if now.kind in FILTERING and now.design:
            shape = self.progress.shape or [32, 32]  # A state of format 1 does not say.
            network.model = Filtered(network.model, now.design[0], now.design[1], self.watch.axes, shape)
        if self.watch.tones and now.kind in TONING and now.design:
            network.model = Toned(network.model, self.watch.tones.scale, now.design[0])

    def state(self) -> dict[str, Any]:
        progress = self.progress._asdict() if self.corrects else None
        return dict(
            copied({"keyframes": self.keyframes, "unreported": self.unreported, "progress": progress})
        )

    def load_state(self, state: dict[str, Any]) -> None:
        state = migrated(copied(state, self.context.device))
        self.keyframes = [prints.cpu() for prints in state["keyframes"]]
        if self.corrects and state["progress"] is not None:
            self.progress = ShiftState.from_saved(state["progress"])
            self.unreported = state["unreported"] and [Output(*part) for part in state["unreported"]]

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        progress = migrated(state)["progress"]
        return (
            ["the correction of shifted images, which is measured anew"]
            if progress and progress["shifted"]
            else []
        )
