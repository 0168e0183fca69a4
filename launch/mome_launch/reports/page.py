"""One HTML file with tables and pictures, which runs no script and loads nothing."""

import base64
import io
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from megatron_mome.settings.fields import SettingsError
from mome_launch.reports.sheets import Sheet, visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPLATE = Path(__file__).with_name("page.html")
_SIGNATURE = b'<meta name="generator" content="megatron-mome">'
_HEAD_BYTES = 1024  # within which a page of ours has its signature
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "mome",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


class Picture(NamedTuple):
    caption: str
    figure: "Figure"


def check_free(path: Path | None, overwrite: bool) -> None:
    """Refuse to replace a file with a page. Call it before the work, so that none is wasted."""
    if path is None:
        return
    if path.expanduser().is_dir():
        raise SettingsError(f"--html {path} exists; name a file.")
    if path.expanduser().exists() and not overwrite:
        raise SettingsError(f"--html {path} exists; name another file, or add --overwrite.")


def announce_page(path: Path | None) -> None:
    """Say where the page is, if one was asked for. Standard output is left to the result, which may be JSON."""
    if path is not None:
        print(f"Wrote {visible(path)}. Open it in a browser.", file=sys.stderr)


def is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(_HEAD_BYTES)


def write_page(
    path: Path, title: str, above: Sequence[Sheet], pictures: Iterable[Picture], below: Sequence[Sheet] = ()
) -> None:
    """Write sheets above and below pictures. Those must be drawn lazily, since the style holds only in here."""
    import jinja2
    from matplotlib import style

    from mome_data.files import atomic_file

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        images = [(picture.caption, _encoded(picture.figure)) for picture in pictures]
    templates = jinja2.Environment(autoescape=True, finalize=visible, trim_blocks=True, lstrip_blocks=True)
    html = templates.from_string(_TEMPLATE.read_text("utf-8")).render(
        title=title, above=above, images=images, below=below
    )
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(html.encode())


def _encoded(figure: "Figure") -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return base64.b64encode(svg.getvalue()).decode()
