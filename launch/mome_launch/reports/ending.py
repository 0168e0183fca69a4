"""What is said when a run has ended."""

import shlex
from contextlib import suppress
from typing import Any

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_data.errors import DataError
from mome_launch.run.facts import facts_folder, open_facts


def describe_ending(summary: dict[str, Any], settings: Settings) -> str:
    """Return how far a run got and, if it finished, its scores and its sample."""
    step = summary["step"]
    if summary["state"] != "finished":
        reached_its_limit = summary["state"] == "stopped" and 0 < settings.run.stop_after <= step
        how = "without run.stop_after" if reached_its_limit else "again"
        return f"\nSaved and stopped at step {step} of {summary['steps']}. Run it {how} to go on."
    text = f"\nFinished {step:,} steps."
    if summary["val_bpb"] is not None:
        text += f" Validation: {summary['val_bpb']:.4f} bits per byte (bpb)."
    if summary["core"] is not None:
        text += f" CORE: {summary['core']:.4f}."
    if "sample" in summary:
        text += f"\n\nSample:\n{summary['sample']}"
    return text


def next_commands(run: str, settings: Settings) -> list[str]:
    """Return commands to try on the finished run in the folder `run`."""
    # Commands that open the model need its plug-ins too.
    model = shlex.join([run, *(word for plugin in settings.run.plugins for word in ("--plugin", plugin))])
    if settings.bank.path and settings.bank.mode == "content":
        with suppress(DataError, SettingsError):  # The facts may have been changed or removed during the run.
            return _bank_commands(model, settings)
    commands = [
        f"mome generate {model} {shlex.quote(settings.run.sample_prompt or 'The')} --seed 1",
        f"mome export {model} --out {shlex.quote(run + '-hf')}",
        f"tensorboard --logdir {shlex.quote(run)}",
    ]
    if settings.data.path.startswith("builtin:"):
        commands += [
            "mome train demo --memory.kind none --run.dir runs/demo-dense",
            f"mome compare runs/demo-dense {model}",
            "mome prepare YOUR_TEXT --out data/mine --vocab-size 4096 --seq-len 128",
            "mome launch small --nproc 2 --data.path data/mine",
        ]
    return commands


def _bank_commands(model: str, settings: Settings) -> list[str]:
    facts = open_facts(settings)
    assert facts is not None
    fact = (facts.split(held_out=True) or facts.entries)[0]
    subject_and_relation = shlex.join(fact.text(facts.tokenizer)[:2])
    return [
        f"mome bank ask {model} {subject_and_relation}",
        f"mome bank edit {model} {subject_and_relation} 'Something else'",
        f"mome bank ask {model} {subject_and_relation}",
        f"mome eval {model} --facts {shlex.quote(str(facts_folder(settings)))}",
    ]
