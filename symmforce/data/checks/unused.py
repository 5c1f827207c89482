"""What a data set holds that a fit does not use."""

import re
from collections import Counter
from collections.abc import Sequence

from symmforce.data.electrons import declared_state, state_of
from symmforce.data.frame import Frame
from symmforce.data.keys import meaning_of
from symmforce.errors import InputError
from symmforce.labels import LABELS, label_of
from symmforce.options.training import FitOptions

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


def refuse_mixed_states(frames: Sequence[Frame]) -> None:
    """A model without charges gives one energy to a geometry, so it would fit their differences as noise."""
    charges = Counter(state_of(frame.atoms).rounded().charge for frame in frames)
    spins = Counter(
        state_of(frame.atoms).rounded().multiplicity
        for frame in frames
        if "multiplicity" in declared_state(frame.atoms)
    )
    for what, counts in (("total charges", charges), ("spins", spins)):
        if len(counts) > 1:
            listed = ", ".join(f"{value:g} in {count}" for value, count in counts.most_common(5))
            raise InputError(
                f"{frames[0].file}: the frames have different {what} ({listed} frames), which only a model "
                "with --charges can see; if the geometry alone tells them apart, --no-charges fits them too"
            )
