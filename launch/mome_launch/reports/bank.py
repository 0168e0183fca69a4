"""The results of `mome bank`, for people. An entry's text may come from any file, so it is printed with escapes."""

from collections.abc import Mapping, Sized
from typing import Any

from mome_launch.inference.bank import entry_line
from mome_launch.reports.sheets import Sheet, print_sheets, visible

Result = Mapping[str, Any]

_SHOWN = 50
_HEADINGS = {
    "take": "Changes that apply makes ({count:,}):",
    "edited": "Changes that would take back an edit, and need --revert-edits ({count:,}):",
    "missing": "Facts that the file lacks, which stay unless --delete-missing ({count:,}):",
}


def print_built(result: Result) -> None:
    for refused in result["refused"]:
        print(visible(f"refused {refused['source']}: {refused['reason']}"))
    print("Built {out}: {facts:,} facts, {subjects:,} subjects, {relations:,} relations".format(**result))
    left_out = f"{len(result['refused']):,} facts were refused, and {result['repeated']:,} repeated."
    print(f"{left_out} The first fact: {visible(result['first'])}")


def print_entries(result: Result) -> None:
    for entry in result["entries"]:
        print(_described(entry))
    print(f"{len(result['entries']):,} of {result['count']:,} entries")


def print_answer(result: Result) -> None:
    print(visible(result["answer"]))
    for layer, entry in result["reads"].items():
        print(f"  layer {layer} read {_described(entry)}")
    if len(result["answers"]) > 1:
        print(f"  all its answers: {visible('; '.join(result['answers']))}")


def print_trace(result: Result) -> None:
    rows = []
    for step in result["tokens"]:
        token = repr(step["token"])
        for layer, entry in step["reads"].items():
            rows.append([token, f"layer {layer}: {_described(entry)}"])
            token = ""  # it stands beside its first layer only
    print_sheets([Sheet(result["prompt"] + result["text"], ["", ""], rows, text_columns=(0, 1))])


def print_changes(result: Result) -> None:
    changes, tokens = result["changes"], result["remaining_tokens"]
    for change in changes[:_SHOWN]:
        old, new = (visible(entry_line(fact)) if fact else "(empty)" for fact in (change["old"], change["new"]))
        print(f"entry {change['id']}: {old}  ->  {new}")
    _print_rest(changes)
    if tokens:
        print(f"The tokenizer still has these tokens of what was removed: {visible(', '.join(tokens[:_SHOWN]))}")
        _print_rest(tokens)
    if changes:
        print(f"Logged in {result['log']}")
    elif not result.get("edited"):
        print("The bank already says that.")


def print_applied(result: Result) -> None:
    print_changes(result)
    _print_differences(result)


def print_diff(result: Result) -> None:
    _print_differences(result)
    if not any(result.values()):
        print("The bank and the file hold the same facts.")


def _print_differences(result: Result) -> None:
    """Print the bank's values after a minus and the file's after a plus, under what `apply` does about them."""
    for group, heading in _HEADINGS.items():
        differences = result.get(group)
        if not differences:
            continue
        print(heading.format(count=len(differences)))
        for each in differences[:_SHOWN]:
            for sign, values, others in (("-", each["bank"], each["file"]), ("+", each["file"], each["bank"])):
                for value in (value for value in values if value not in others):
                    print(visible(f"{sign} {each['subject']} | {each['relation']} | {value}"))
        _print_rest(differences)


def _print_rest(items: Sized) -> None:
    if len(items) > _SHOWN:
        print(f"... and {len(items) - _SHOWN:,} more; --json lists all")


def _described(entry: Result | None) -> str:
    if entry is None:
        return "nothing"
    source = f"  ({entry['source']})" if entry["source"] else ""
    return visible(f"entry {entry['id']}: {entry_line(entry)}{source}")
