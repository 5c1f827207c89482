import sys

import typer

from symmforce.cli.terminal import say, say_table


def selftest() -> None:
    """Check and time every back end of this machine against the reference. It exits with 1 on a mismatch."""
    from symmforce.workflows.selftest import describe_auto, describe_machine, findings

    say("\n".join(describe_machine()))
    say("Compiling, checking and timing. The first time, that takes a minute or more.", sys.stderr)
    found, rows = list(findings()), [["back end", "check", "error", "µs per atom and force call", "result"]]
    for each in found:
        times = ", ".join(
            f"{time:,.1f} at {atoms} atoms" for atoms, time in (each.microseconds or {}).items()
        )
        rows.append(
            [
                each.hardware,
                each.subject,
                "" if each.error is None else f"{each.error:.1e}",
                times,
                each.failure or "ok",
            ]
        )
    say_table(rows)
    say(describe_auto(found))
    if any(each.failure for each in found):
        raise typer.Exit(1)
