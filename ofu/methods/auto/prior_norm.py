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
from ofu.methods.auto import trial as trials
from ofu.methods.auto.confidence_watch import ALARM, ConfidenceWatch
from ofu.methods.auto.corrections import FILTERING, MATCHING, Correction, Corrector, Kind
from ofu.methods.auto.drift import RECENT, Window
from ofu.methods.auto.frames import OUT_OF_RANGE, Frames, FrameSorter, rows_of, study_frames
from ofu.methods.auto.image_watch import ImageWatch
from ofu.methods.auto.layer_match import LayerMatch
from ofu.methods.auto.misfit import Expected
from ofu.methods.auto.neighbours import Rows
from ofu.methods.auto.progress import Outcome, Progress
from ofu.methods.auto.source_scores import remembered_scores
from ofu.methods.auto.spectrum import Filtered, Spectra
from ofu.methods.auto.study import study
from ofu.methods.auto.taps import install_taps
from ofu.methods.auto.trial import Entrant, Judge, study_features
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
    alters_model, changes_weights, judges_itself = True, False, True
    pooling = "repeat"

    RELEASE = 0.8
    """A shift starts at a distance of 1 and ends under this, so that it does not flicker."""
    PAUSE = 8
    """A trial is repeated after this many times its length, which bounds its share of the work."""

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
        self.kinds = [Kind.NONE, *([Kind.LAYERS] if self.layers else [])]
        if self.use_spectrum and self.watch.spectra is not None:
            self.kinds.append(Kind.FILTER_AND_LAYERS if self.layers else Kind.FILTER)
        self.progress = Progress.at_start(Window.empty(self.watch.frame), self.corrector.begin(Kind.NONE))
        self._warned: set[str] = set()
        self.confidence: ConfidenceWatch | None = None
        self.judge: Judge | None = None
        frames, scores = None, remembered_scores(context)
        if scores is not None:
            calibration = Calibration(*scores[0])
            self.confidence = ConfidenceWatch(calibration, Expected(*scores[2]))
        if context.can_remember("frames"):
            frames = context.remember("frames", lambda: study_frames(context))
            features = context.remember(
                "class Gaussians", lambda: study_features(context.held_out(), calibration)
            )
            self.judge = Judge(features, calibration, self.corrector.prior) if self.trial else None
        else:
            self._warn(OLD_STATE)
        self.sorter = FrameSorter(frames, source["inputs"]["largest"])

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
            outcome, done = self._learn_from(now, frames, x, proceed)
        records.put(outcome)
        records.put(frames)
        return self._assemble(outcome, x, done, proceed)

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

    def _learn_from(
        self, now: Progress, frames: Frames, whole: Tensor, proceed: Forward
    ) -> tuple[Outcome, Output | None]:
        """What a batch's fresh rows lead to, and the output for them or for the whole batch."""
        if not frames.fresh:
            return Outcome(now, frames), None
        x, frame = rows_of(whole, frames.fresh), self.watch.frame
        look = self.watch.look(x)
        seen, change = now.seen.advance(look.coordinates, frame, max(self.window, 4 * len(x)))
        distance, changed = torch.stack([seen.shift(frame), change]).tolist()
        goes_on = now.shifted and not changed
        now = now._replace(seen=seen, distance=distance, doubt=0.0 if changed else now.doubt)
        frozen = None
        if distance <= (self.RELEASE if goes_on else 1) and not (goes_on and now.alarmed):
            output = proceed(whole)
            frozen = Output(*(rows_of(part, frames.fresh) for part in output))
            now = self._watched(now, frozen)
            if not now.alarmed:
                untouched = self.corrector.with_forecast(self._uncorrected(now.in_use), frozen)
                now = now._replace(shifted=False, entrants=[Entrant(untouched, [])])
                return Outcome(now, frames), output
        before = now.in_use.kind if goes_on else None
        now = self._entered(now, goes_on)._replace(shifted=True)
        now, output = self._advance(now, x, look.spectra, frozen, proceed)
        restart = None
        if now.in_use.kind != before:
            restart = now.entrants[0].rows or [Rows.of(output)]
        if len(now.entrants) == 1:
            now = now._replace(entrants=[Entrant(now.in_use, [])])
        return Outcome(now, frames, restart), output

    def _uncorrected(self, correction: Correction) -> Correction:
        unused = correction.kind == Kind.NONE and not correction.size
        return correction if unused else self.corrector.begin(Kind.NONE, correction.forecast)

    def _watched(self, now: Progress, frozen: Output) -> Progress:
        if self.confidence is None:
            return now
        doubt = self.confidence.advance(now.doubt, frozen.logits)
        return now._replace(doubt=doubt, alarmed=doubt > 0 if now.alarmed else doubt >= ALARM)

    def _entered(self, now: Progress, goes_on: bool) -> Progress:
        """With a trial's entrants, if the images have just changed or it is time for another."""
        if goes_on and (now.pause > 0 or len(now.entrants) > 1 or not self.judge):
            return now
        holder = [Entrant(now.in_use, [], trials.HOLDER_MARGIN)] if goes_on else []
        kinds = self.kinds if self.judge else self.kinds[-1:]
        others = [kind for kind in kinds if not (goes_on and kind == now.in_use.kind)]
        entrants = holder + [Entrant(self.corrector.begin(kind, now.in_use.forecast), []) for kind in others]
        return now._replace(entrants=entrants)

    def _advance(
        self, now: Progress, x: Tensor, spectra: Spectra | None, frozen: Output | None, proceed: Forward
    ) -> tuple[Progress, Output]:
        """Run every entrant on fresh images. The output is that of the one that then leads."""
        on_trial, limit = len(now.entrants) > 1, max(self.window, 4 * len(x))
        entrants, outputs = [], {}
        for entrant in now.entrants:
            correction = entrant.correction
            if correction.kind == Kind.NONE:
                output, correction = (
                    frozen or proceed(x),
                    correction._replace(size=min(correction.size + len(x), limit)),
                )
                now = now if frozen else self._watched(now, output)
            elif self.context.clock % min(self.refresh, 1 + correction.size // max(64, 4 * len(x))):
                output = self.corrector.held(correction, x, spectra, proceed)
            else:
                output, correction = self.corrector.measured(correction, x, spectra, limit, proceed)
            correction, outputs[correction.kind] = self.corrector.with_forecast(correction, output), output
            entrants.append(entrant.after(output, correction) if on_trial else Entrant(correction, []))
        if not on_trial:
            return now._replace(entrants=entrants, pause=now.pause - len(x)), output
        seen = entrants[0].seen
        if self.judge and (seen // trials.ROUND > (seen - len(x)) // trials.ROUND or seen >= self.trial):
            entrants = self.judge.standings(entrants, self.trial)
        now = now._replace(entrants=entrants, pause=self.PAUSE * self.trial)
        return now, outputs[now.in_use.kind]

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
            outcome, output = self._learn_from(outcome.after, outcome.frames, step.inputs, pending.proceed)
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
            self.progress = Progress.from_format_1(state, self.kinds[-1], self.corrector)

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        shifted = state["shifted"] if "entrants" in state else state["size"]
        return ["the correction of shifted images, which is measured anew"] if shifted else []
