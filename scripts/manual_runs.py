"""Run the examples with which the manual's pages begin, and put their output and pictures into the pages.

    python -m scripts.manual_runs

An example is a console block after the comment `<!-- run -->`. A comment `<!-- from PAGE.html -->` names the
report that has the next picture, under the same description. The pages share one folder,
in the order of `PAGES`.
"""

import base64
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = "training", "dynamics", "analysis", "learning", "properties", "rates", "melting", "building"
EXAMPLE = re.compile(r"<!-- run -->\n```console\n(.*?)^```", re.S | re.M)
PICTURE = re.compile(r"<!-- from (\S+) -->\n!\[(.*)\]\((\S+)\)")


def commands_in(block: str) -> list[list[str]]:
    """Return the words of each command, after the program's name."""
    return [shlex.split(line)[2:] for line in block.splitlines() if line.startswith("$ ")]


def picture_in(page: Path, description: str) -> bytes:
    (encoded,) = re.findall(f'alt="{description}"[^>]*base64,([^"]+)', page.read_text("utf-8"))
    return base64.b64decode(encoded)


def renew(page: Path, folder: Path) -> None:
    def run(example: re.Match) -> str:
        lines = ["<!-- run -->", "```console"]
        for words in commands_in(example[1]):
            command = [sys.executable, "-m", "symmforce", *words]
            done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
            lines += [f"$ symmforce {shlex.join(words)}", *done.stdout.splitlines()]
        return "\n".join([*lines, "```"])

    page.write_text(text := EXAMPLE.sub(run, page.read_text("utf-8")), "utf-8")
    for source, description, target in PICTURE.findall(text):
        (page.parent / target).write_bytes(picture_in(folder / source, description))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "data", Path(folder, "data"))
        for name in PAGES:
            renew(ROOT / "docs" / f"{name}.md", Path(folder))


if __name__ == "__main__":
    main()
