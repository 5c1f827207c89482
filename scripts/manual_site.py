"""The pages that MkDocs makes from other files: the README, the changelog and the reference."""

import inspect
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import typer.main
from mkdocs.structure.files import File, Files

import symmforce
from symmforce.cli import COMMANDS, app

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: Any) -> Files:
    pages = {"index.md": _moved("README.md"), "changelog.md": _moved("CHANGELOG.md")}
    for name, text in (pages | {"reference.md": "\n".join(_reference())}).items():
        files.append(File.generated(config, name, content=text))
    return files


def _moved(name: str) -> str:
    """Return a file of the top level, with links that work from among the other pages."""
    text = (ROOT / name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _reference() -> Iterator[str]:
    yield "# Reference\n"
    yield "In Python, each flag is a keyword, with `_` in place of `-`.\n"
    commands: Any = typer.main.get_command(app)
    for function in (each for group in COMMANDS.values() for each in group):
        yield from _of_command(function.__name__, commands.commands[function.__name__])
    yield "## Other names in Python\n"
    for name in sorted(set(symmforce.__all__) - set(commands.commands)):
        yield f"### symmforce.{name}\n"
        yield from _of_name(name)


def _of_command(name: str, command: Any) -> Iterator[str]:
    arguments = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
    yield f"## {name}\n\n```sh\nsymmforce {' '.join([name, *arguments])}\n```\n\n{escape(command.help)}\n"
    if command.params:
        yield "| Argument or flag | Meaning |\n| --- | --- |"
    for each in command.params:
        is_flag = each.param_type_name == "option"
        names = [*each.opts, *each.secondary_opts] if is_flag else [each.name.upper()]
        choices = each.metavar.replace("|", ", ") + ". " if "|" in (each.metavar or "") else ""
        meaning = escape(choices + (each.help or "")).replace("[default: ", "Default: ").removesuffix("]")
        yield f"| {', '.join(f'`{word}`' for word in names)} | {meaning} |"
    yield ""
    if name in symmforce.__all__:
        yield from _of_name(name)


def _of_name(name: str) -> Iterator[str]:
    member = getattr(symmforce, name)
    if not (inspect.isclass(member) and issubclass(member, BaseException)):
        signature = inspect.signature(member)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        yield f"```python\nsymmforce.{name}{inspect.Signature(bare)}\n```\n"
    yield f"{inspect.getdoc(member) or ''}\n"
