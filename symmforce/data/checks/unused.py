"""What a data set holds that a fit does not use."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from symmforce.data.electrons import declared_state, state_of
from symmforce.data.frame import Frame
from symmforce.data.keys import meaning_of
from symmforce.labels import LABELS, label_of
from symmforce.options import FitOptions

# Keys of results that other models are trained on. Inputs such as `initial_charges` are no labels.
_OTHER_LABELS = re.compile(
    r"(?!initial_|symmforce_)(.*_)?(dipoles?(_moment)?|born.*|bec|polari[sz]a.*|quadrupole|charges|magmoms?"
    r"|energies|stresses|hessian|unused_.*)",
    re.IGNORECASE,
)


def unused_labels(frames: Sequence[Frame], options: FitOptions) -> list[str]:
    """Each field that looks like a label but is not fitted, with the number of frames that have it."""
    counts: Counter[str] = Counter()
    for frame in frames:
        keys = map(str, (*frame.atoms.info, *frame.atoms.arrays))
        counts.update(key for key in keys if _OTHER_LABELS.fullmatch(key))
        counts.update(
            frame.keys[name] for name in LABELS if name in frame.labels and not options.weight_of(name)
        )
    return [f"{key} ({count})" for key, count in counts.items()]


def has_labels_of_charges(frames: Sequence[Frame]) -> bool:
    """Whether a model with charges would find more labels among the other fields."""
    keys = {str(key) for frame in frames for key in (*frame.atoms.info, *frame.atoms.arrays)}
    return any(label_of(meaning.form).needs_charges for meaning in map(meaning_of, keys) if meaning)


def unseen_state_warnings(frames: Sequence[Frame]) -> Iterator[str]:
    """For a model without charges: a message if the frames mix total charges, and one if they mix spins."""
    charges = Counter(state_of(frame.atoms).rounded().charge for frame in frames)
    if len(charges) > 1:
        yield _mixture("total charges", charges)
    spins = Counter(declared_state(frame.atoms).get("multiplicity") for frame in frames)
    del spins[None]
    if len(spins) > 1:
        yield _mixture("spins", spins)


def _mixture(what: str, counts: Counter) -> str:
    listed = ", ".join(f"{value:g} in {count}" for value, count in counts.most_common(5))
    return (
        f"the frames have different {what} ({listed} frames), which the model cannot see: "
        "it gives one energy to a geometry, and fits the differences as noise; --charges lets it see them"
    )
