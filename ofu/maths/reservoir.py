"""The bookkeeping of NOTE's memory: reservoir sampling, balanced by predicted class."""

from collections.abc import Sequence

import torch


def admit(
    held: list[int], seen: list[int], labels: Sequence[int], capacity: int, draw: torch.Generator
) -> dict[int, int]:
    """Offer samples to a memory in turn, and return {slot: position in `labels`} for those that stay.

    `held` (the class in each slot) and `seen` (the samples offered of each class) are updated in place. Once
    the memory is full, a sample of a smaller class evicts a random one of a largest class, and any other is
    reservoir-sampled within its class.
    """
    slots: dict[int, list[int]] = {}
    for slot, label in enumerate(held):
        slots.setdefault(label, []).append(slot)
    chances = torch.rand(len(labels), dtype=torch.float64, generator=draw).tolist()
    writes: dict[int, int] = {}
    for position, (label, chance) in enumerate(zip(labels, chances, strict=True)):
        seen[label] += 1
        own = slots.setdefault(label, [])
        if len(held) < capacity:
            slot = len(held)
            held.append(label)
            own.append(slot)
        elif len(own) < (most := max(map(len, slots.values()))):
            # Sorted, so that the choice does not depend on how the stream was cut into batches.
            crowded = sorted(slot for group in slots.values() if len(group) == most for slot in group)
            slot = crowded[int(chance * len(crowded))]
            slots[held[slot]].remove(slot)
            held[slot] = label
            own.append(slot)
        elif (rank := int(chance * seen[label])) < len(own):
            slot = sorted(own)[rank]
        else:
            continue
        writes[slot] = position
    return writes
