"""What `patch` did to a model."""

from collections import Counter


class PatchReport(dict[str, dict[str, str | None]]):
    """For each part of `patch`, the layers that it found, by name: None if replaced, or else why the layer was left."""

    def __repr__(self) -> str:
        return "\n".join(f"{part}: {_summary(layers)}" for part, layers in self.items()) or "not patched"


def _summary(layers: dict[str, str | None]) -> str:
    counts = Counter(layers.values())
    phrases = [f"{counts.pop(None, 0)} replaced"]
    for reason, count in counts.items():
        first = next(name for name, found in layers.items() if found == reason)
        phrases.append(f"{count} left, such as {first or 'the model itself'}: {reason}")
    return "; ".join(phrases) if layers else "none found"
