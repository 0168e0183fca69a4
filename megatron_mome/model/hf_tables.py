"""`from_pretrained(..., table_place=...)`, which keeps tables in host memory or on disk.

`device_map` cannot do that well: it copies an offloaded weight to the GPU whole, for every token.
"""

import re
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from .hf_offload import is_for_an_adapter
from .table import Table
from .table_file import map_tensor
from .table_options import TablePlace, require_choice
from .transformer import Transformer

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Base
else:
    _Base = object

_TABLE_KEY = r"(^|\.)table\.weight$"
# While a model loads without its tables, this gathers the file that holds each of them, by its key.
_table_files: ContextVar[dict[str, str] | None] = ContextVar("table_files", default=None)


class TablePlacing(_Base):
    """It comes before `PreTrainedModel` among a model's bases."""

    @classmethod
    def from_pretrained(cls, *args: Any, table_place: TablePlace = "device", **kwargs: Any) -> Any:
        """Load as transformers does. At "host" or "disk", tables are frozen, and stay there wherever the rest goes."""
        require_choice("table_place", table_place, TablePlace)
        if table_place == "device":
            return super().from_pretrained(*args, **kwargs)

        files: dict[str, str] = {}
        earlier = _table_files.set(files)
        try:
            loaded = super().from_pretrained(*args, **kwargs)
        finally:
            _table_files.reset(earlier)
        model: Any = loaded[0] if isinstance(loaded, tuple) else loaded
        _attach_tables(model, files, table_place)
        model.base_model.transformer.register_forward_pre_hook(_refuse_wrapped_tables)
        return loaded

    def post_init(self) -> None:
        """Hide the tables from transformers if they are to be placed, so that it neither loads nor counts them."""
        if _table_files.get() is not None:
            for table in _tables(self).values():
                table.keep_on_host(table.weight.to("meta"))
            self._keys_to_ignore_on_load_unexpected = [*(self._keys_to_ignore_on_load_unexpected or ()), _TABLE_KEY]
        super().post_init()

    @classmethod
    def _load_pretrained_model(cls, *args: Any, **kwargs: Any) -> Any:
        """Note where the tables are. Their own files are withheld, since transformers cannot open one above memory."""
        table_files = _table_files.get()
        if table_files is None or is_for_an_adapter(kwargs):
            return super()._load_pretrained_model(*args, **kwargs)

        model, state_dict, files, *others = args
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("table_place needs weights in safetensors files, as save_pretrained writes by default.")
        other_files = []
        for file in files:
            with safe_open(file, framework="numpy") as stored:
                keys = stored.keys()
            table_keys = [key for key in keys if re.search(_TABLE_KEY, key)]
            table_files |= dict.fromkeys(table_keys, file)
            if table_keys != keys:
                other_files.append(file)
        return super()._load_pretrained_model(model, state_dict, other_files, *others, **kwargs)


def _tables(model: Any) -> dict[str, Table]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Table)}


def _refuse_wrapped_tables(transformer: Transformer, _: Any) -> None:
    """PEFT wraps the modules that it is asked to train, and says nothing if one has nothing to train."""
    if not all(isinstance(table, Table) for table in transformer.tables().values()):
        raise ValueError(
            "Tables on the host or on disk cannot be trained. "
            "Leave them out of modules_to_save, or load the model with table_place='device'."
        )


def _attach_tables(model: Any, files: dict[str, str], place: TablePlace) -> None:
    # The model without a head loads from the files of the one with it, and the other way round.
    prefix = f"{model.base_model_prefix}."
    keys = {key.removeprefix(prefix): key for key in files}
    for name, table in _tables(model).items():
        key = keys.get(f"{name}.weight".removeprefix(prefix))
        if key is None:
            raise ValueError(f"{model.name_or_path} lacks {name}.weight.")
        stored = map_tensor(files[key], key, scattered=place == "disk")
        if not table.fits(stored):
            raise ValueError(f"{files[key]} holds {key} in another shape or type than config.json states.")
        table.keep_on_host(stored if place == "disk" else stored.clone())
