"""Loads what a command's MODEL argument names: with our code if it can be converted, else with transformers."""

from collections.abc import Sequence
from typing import Any

from megatron_mome.backend import Backend
from megatron_mome.evaluation.scorers import ModelScorer, Scorer, TransformersScorer
from megatron_mome.generation.decoder import Decoder, Feeds, TransformersDecoder
from megatron_mome.model.table_options import TablePlace, require_choice
from megatron_mome.parallel.world import World
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError, UnsupportedModelError
from mome_checkpoints.formats.conventions import composes_text, stop_ids
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import locate, open_model
from mome_checkpoints.source import ModelSource
from mome_data.errors import DataError
from mome_data.pretrained import declared_start, listed_ids, load_auto_tokenizer, quiet_transformers
from mome_launch.cluster.fit import require_room_to_load

_ASSUMED_CONTEXT = 2048  # of a model whose config states none


class OwnModel:
    """A stored model in our code, with its tokenizer as `codec`."""

    def __init__(self, source: ModelSource, backend: Backend, table_place: TablePlace = "device") -> None:
        self.source, self.codec = source, source.tokenizer()
        if composes_text(source.conventions):
            self.codec = self.codec.composing()
        require_room_to_load(source.name, source.config, backend, source.table_dtype, table_place)
        self.module = load_model(source, backend, table_place)
        self.context = source.config.context
        self.stop_ids = {self.codec.bos_id, *stop_ids(source.conventions)}

    def start_of(self, prompt: str) -> list[int]:
        """Return the tokens of a document that begins with `prompt`."""
        # A bank knows a name by the tokens that it has after a space.
        space = " " if self.source.config.bank and prompt[:1].strip() else ""
        return [self.codec.bos_id, *self.codec.encode(space + prompt)]

    def scorer(self, world: World) -> Scorer:
        return ModelScorer(self.module, world, self.codec.bos_id)

    def decoder(self, length: int) -> Feeds:
        return Decoder(self.module, length)


class TransformersModel:
    """A causal model that only transformers can run, behind the same methods as `OwnModel`."""

    def __init__(self, name: str, backend: Backend) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        folder, hub_name = locate(name)
        tokenizer = load_auto_tokenizer(folder, hub_name)
        self.codec = TransformersCodec(tokenizer, declared_start(tokenizer, folder))
        try:
            with quiet_transformers():
                # A config's own choice of attention may name code on the Hub.
                loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                    hub_name or folder,
                    dtype=backend.dtype,
                    trust_remote_code=False,
                    attn_implementation=None,
                    output_loading_info=True,
                )
        except Exception as error:  # It raises many kinds, such as ImportError for a quantised model.
            raise CheckpointError(f"transformers cannot load {name} as a causal model: {error}") from error
        module, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(f"{name} lacks {', '.join(missing[:3])}, which transformers would fill at random.")
        self.module: Any = module.to(backend.device)
        self.context = getattr(self.module.config.get_text_config(), "max_position_embeddings", _ASSUMED_CONTEXT)
        self.stop_ids = {self.codec.bos_id, *listed_ids(self.module.generation_config.eos_token_id)}

    def start_of(self, prompt: str) -> list[int]:
        return [self.codec.bos_id, *self.codec.encode(prompt)]

    def scorer(self, world: World) -> Scorer:
        return TransformersScorer(self.module, world)

    def decoder(self, length: int) -> Feeds:
        if length > self.context:
            raise CheckpointError(f"This model reads at most {self.context:,} tokens; lower --max-tokens.")
        return TransformersDecoder(self.module)


class TransformersCodec:
    """A tokenizer of transformers, which treats text that spells a special token as text."""

    def __init__(self, tokenizer: Any, bos_id: int | None) -> None:
        if bos_id is None:
            raise DataError(f"{tokenizer.name_or_path} declares no start or end token to begin a document with.")
        self.tokenizer, self.bos_id = tokenizer, bos_id

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


AnyModel = OwnModel | TransformersModel


def load_any(name: str, backend: Backend, table_place: TablePlace = "device") -> AnyModel:
    """Load a model with our code if that can compute it, and else with transformers."""
    require_choice("table_place", table_place, TablePlace, SettingsError)
    try:
        return OwnModel(open_model(name), backend, table_place)
    except UnsupportedModelError:
        return TransformersModel(name, backend)
