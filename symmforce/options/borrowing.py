"""The options for borrowing labels from a cheap calculator."""

from dataclasses import dataclass

from symmforce.options.declaring import OnResume, option


@dataclass(frozen=True)
class BorrowOptions:
    """The pool of frames that a baseline labels."""

    on_resume = OnResume.CHANGEABLE

    pool_temperature: float | None = option(
        None, "In K: the hottest of the baseline's frames. Default: 400 K above the data.", 1, 1e5
    )
    timeout: float | None = option(
        None,
        "Seconds after which a call of the baseline is given up. Default: --time.",
        1e-3,
        1e9,
    )
