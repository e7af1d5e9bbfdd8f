"""Deciding when an event begins and ends, so that each raises one alert."""

from dataclasses import dataclass
from typing import NamedTuple

FALL = 0.10
"""Accuracy has fallen when it is this far under its earlier level, beyond its noise."""
SETTLING = 1000
"""For this many images after an alert, a further fall belongs to the same event."""
FLOOD = 0.15
"""The share of junk among the latest images at which a flood begins. It ends at a third of that."""
LEAST_JUNK = 16
HARM = 0.03
"""Adapting hurts when the frozen model is better by this much, beyond the noise."""


class Reading(NamedTuple):
    """An estimate, and how far chance alone could have moved it."""

    value: float
    margin: float


@dataclass
class Watch:
    """Each method takes the newest readings, and returns a message if an event has just begun."""

    level: float | None = None
    """The accuracy that the stream is known to have reached since the last fall."""
    settling_until: int = 0
    flooded: bool = False
    hurting: bool = False

    def accuracy_fell(self, latest: Reading, lasting: Reading, seen: int) -> str | None:
        """`latest` is of the last few hundred images, and `lasting` of the whole window."""
        before, reached = self.level, lasting.value - lasting.margin
        if before is not None and seen < self.settling_until:
            self.level = min(before, latest.value)
        elif before is not None and (now := min(latest, lasting, key=sum)).value + now.margin < before - FALL:
            self.level, self.settling_until = now.value, seen + SETTLING
            return f"Estimated accuracy has fallen from {before:.0%} to {now.value:.0%}."
        else:
            self.level = reached if before is None else max(before, reached)
        return None

    def junk_flood(self, junk: int, images: int) -> str | None:
        before = self.flooded
        self.flooded = junk > FLOOD / 3 * images if before else junk >= max(LEAST_JUNK, FLOOD * images)
        if self.flooded and not before:
            return f"{junk} of the last {images} images are blank, static or not finite. Check their source."
        return None

    def adapting_hurts(self, gain: Reading) -> str | None:
        """`gain` is the adapted model's accuracy less the frozen model's."""
        before = self.hurting
        self.hurting = gain.value < gain.margin if before else gain.value + gain.margin < -HARM
        if self.hurting and not before:
            return f"Adapting seems to hurt: the frozen model is about {-100 * gain.value:.0f} points better."
        return None
