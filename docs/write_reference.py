"""Write reference.md from the settings and commands that the code declares.

python docs/write_reference.py [FILE]
"""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

from megatron_mome.model.parts import Part, registered_parts
from megatron_mome.settings.build import all_fields
from megatron_mome.settings.fields import part_key
from megatron_mome.settings.schema import SECTIONS
from megatron_mome.settings.values import as_text, is_list_type
from mome_launch.cli import _app

PAGE = Path(__file__).with_name("reference.md")
_COLUMNS = ("Takes", "Default", "Meaning")
_COMMON_FROM = 8  # An option that so many commands share is described once.

Line = tuple[str, str, str]

_INTRODUCTION = """\
# Reference

Every [setting](#settings), [built-in part](#built-in-parts) and [command](#commands). The [glossary](glossary.md)
explains the words. `python docs/write_reference.py` writes this page from the code, so make changes there."""

_ABOUT_SETTINGS = """\
Give a setting as `--memory.slots 8` on the command line, as `slots = 8` under `[memory]` in a
[recipe](training.md#recipes-and-settings), or as `{"memory.slots": 8}` in [Python](extending.md#python). On the command
line, a list has commas between its items. Recipes and [parts](#built-in-parts) change some of these defaults, and
`mome recipes RECIPE` prints the values that hold."""

_ABOUT_PARTS = "A part's own settings count only in a model that has the part. [Models](models.md) defines each part."


def reference() -> str:
    """Return the text of the page."""
    paragraphs = [_INTRODUCTION, "## Settings", _ABOUT_SETTINGS]
    for section in SECTIONS:
        paragraphs += [f"### {section}", _settings_table(section)]
    paragraphs += ["## Built-in parts", _ABOUT_PARTS, _parts_table()]

    commands = dict(commands_under(typer.main.get_command(_app()), "mome"))
    index = [(f"[`{name}`](#{name.replace(' ', '-')})", _summary(command)) for name, command in commands.items()]
    uses = Counter(line for command in commands.values() for line in _option_lines(command))
    common = [line for line, count in uses.items() if count >= _COMMON_FROM]
    paragraphs += ["## Commands", _table(("Command", "Does"), index), "### Common options", _table(_COLUMNS, common)]
    for name, command in commands.items():
        paragraphs += _command_paragraphs(name, command, common)
    return "\n\n".join(paragraphs) + "\n"


def commands_under(group: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each command that can be run, with its whole name, such as `mome bank ask`."""
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def _settings_table(section: str) -> str:
    lines = [
        (f"`{key}`", _code(field.default), _allowed_values(field), field.metadata["meaning"])
        for key, field in all_fields().items()
        if key.startswith(f"{section}.")
    ]
    return _table(("Setting", "Default", "Takes", "Meaning"), lines)


def _allowed_values(field: Field) -> str:
    if is_list_type(field.type):
        return f"a list of {_allowed_item(get_args(field.type)[0], field)}"
    return _allowed_item(field.type, field)


def _allowed_item(kind: Any, field: Field) -> str:
    if kind in (int, float):
        least, most = field.metadata["least"], field.metadata["most"]
        number = "integer" if kind is int else "number"
        return f"{number} from {least:,}" if most is None else f"{number} from {least:,} to {most:,}"
    if kind is bool:
        return "`true`, `false`"
    if kind is str:
        return "text"
    return _choices(kind) or "`PATH=WEIGHT,...`"


def _choices(kind: Any) -> str:
    """Return the values of the Literal that a type is or holds, or "" if it has none."""
    if get_origin(kind) is Literal:
        return ", ".join(map(_code, get_args(kind)))
    return "".join(map(_choices, get_args(kind)))


def _parts_table() -> str:
    parts = sorted(registered_parts(), key=lambda part: (part.key, part.name))
    return _table(("Part", "Is", "Its own settings", "Defaults that it changes"), map(_part_line, parts))


def _part_line(part: type[Part]) -> Sequence[str]:
    description = inspect.getdoc(inspect.getmodule(part)).splitlines()[0]  # Each built-in part has a file to itself.
    own_settings = [f"`{part_key(part, field.name)}`" for field in fields(part)]
    changed_defaults = [f"`{key} = {as_text(value)}`" for key, value in part.defaults.items()]
    return f"`{part.key} = {part.name}`", description, ", ".join(own_settings), ", ".join(changed_defaults)


def _summary(command: Any) -> str:
    return " ".join(command.help.split("\n\n")[0].split())


def _command_paragraphs(name: str, command: Any, common: Sequence[Line]) -> list[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = list(_option_lines(command))
    usage = " ".join([name, *map(_placeholder, arguments), "[OPTIONS]"])
    lines = [(f"`{_placeholder(argument)}`", "", argument.help or "") for argument in arguments]
    lines += [line for line in options if line not in common]
    paragraphs = [f"### {name}", inspect.cleandoc(command.help), f"```text\n{usage}\n```", _table(_COLUMNS, lines)]
    if shared := [line[0] for line in options if line in common]:
        paragraphs.append(f"[Also](#common-options) {', '.join(shared)}.")
    return paragraphs


def _option_lines(command: Any) -> Iterator[Line]:
    # Typer's own help text changes with its version, so the page is made from what our functions declare.
    types = get_type_hints(command.callback)
    for option in command.params:
        if option.param_type_name == "option":
            meaning = option.help or ""
            if choices := _choices(types[option.name]):
                meaning += f" One of {choices}."
            yield f"`{_spelling(option, types[option.name])}`", _option_default(option), meaning
    if command.epilog:  # It describes an option that is parsed with the settings.
        spelling, meaning = command.epilog.split(": ", 1)
        yield f"`{spelling}`", "", meaning


def _placeholder(argument: Any) -> str:
    if argument.metavar:
        return argument.metavar
    word = argument.name.upper() + ("..." if argument.nargs == -1 else "")
    return word if argument.required else f"[{word}]"


def _spelling(option: Any, kind: Any) -> str:
    names = ", ".join([*option.opts, *option.secondary_opts])
    if option.is_flag:
        return names
    is_number = re.search(r"\b(int|float)\b", str(kind))
    return f"{names} {option.metavar or ('N' if is_number else option.name.upper())}"


def _option_default(option: Any) -> str:
    if option.required:
        return "required"
    if isinstance(option.show_default, str):
        return option.show_default
    is_unset = option.default is None or option.default is False
    return "" if is_unset else _code(option.default)


def _code(value: Any) -> str:
    text = as_text(value)
    return f"`{text}`" if text else ""


def _table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def joined(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([joined(columns), "|" + "---|" * len(columns), *map(joined, lines)])


if __name__ == "__main__":
    Path(sys.argv[1] if len(sys.argv) > 1 else PAGE).write_text(reference(), encoding="utf-8")
