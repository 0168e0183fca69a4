"""What `mome check` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mome_launch.reports.sheets import Sheet

if TYPE_CHECKING:
    from mome_launch.run.check import Difference
    from mome_launch.run.checking import RealStep, Verdict

_NAMED_TENSORS = 5  # in the error


def verdict_sheets(verdict: "Verdict") -> list[Sheet]:
    """Return a table for each step that was compared."""
    step = f"One step on {verdict.ranks} rank(s)"
    sheets = [_sheet("In fp32", verdict.differences, f"{step} equals one process.")]
    if real := verdict.real_step:
        sheets.append(
            _sheet(f"As it will run ({_manner(real)})", real.differences, f"{step} differs only by rounding.")
        )
    return sheets


def describe_faults(verdict: "Verdict") -> str:
    """Return a sentence for each step that failed, which names its first tensors that did."""
    sentences = []
    if unequal := verdict.unequal:
        count = f"{len(unequal)} of {len(verdict.differences)} tensors"
        sentences.append(f"{count} differ from one process: {_listed(unequal)}.")
    if (real := verdict.real_step) and (beyond := real.beyond_rounding):
        count = f"{len(beyond)} of {len(real.differences)} tensors"
        sentences.append(f"As it will run ({_manner(real)}), {count} differ by more than rounding: {_listed(beyond)}.")
    return " ".join(sentences)


def _sheet(title: str, differences: Sequence["Difference"], if_sound: str) -> Sheet:
    """Return a table with the tensor of each group that is nearest to its limit, or farthest past it."""
    rows = []
    for group in dict.fromkeys(each.group for each in differences):
        members = [each for each in differences if each.group == group]
        worst = max(members, key=lambda each: (not each.equal, each.error / each.limit))
        rows.append([group, str(len(members)), f"{worst.limit:.1e}", f"{worst.error:.1e}", worst.name])
    notes = [if_sound] if all(each.equal for each in differences) else []
    columns = ["", "tensors", "limit", "worst", "in"]
    return Sheet(title=title, columns=columns, rows=rows, notes=notes, text_columns=(0, 4))


def _manner(real: "RealStep") -> str:
    return f"{real.dtype}, {'compiled' if real.compiled else 'not compiled'}, {real.kernels} kernels"


def _listed(differences: Sequence["Difference"]) -> str:
    return ", ".join(f"{each.name} ({each.error:.1e})" for each in differences[:_NAMED_TENSORS])
