"""Tools that tune an export append its special tokens as text, and take its padding token out of the loss."""

from pathlib import Path

import pytest
import torch
import transformers

from folders import SPECIALS, edit, save_folder
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.open_model import open_model
from mome_data.tokenizer import Tokenizer
from sources import random_source

STORED = Path(__file__).parents[1] / "stored"


def exported_tokenizer(source, folder):
    export_model(source, folder, torch.float32, 10**9)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def assert_the_end_token_is_trained_on(tokenizer):
    examples = [tokenizer(text + tokenizer.eos_token) for text in ("a", "a much longer text")]
    labels = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(examples)["labels"]
    length = len(examples[0].input_ids)
    assert labels[0, length - 1] == labels[1, -1] == tokenizer.eos_token_id
    assert set(labels[0, length:].tolist()) == {-100}


def test_a_tokenizer_that_we_trained_reads_its_special_tokens_only_in_an_export(data, tmp_path):
    tokenizer = exported_tokenizer(random_source(data), tmp_path)
    assert_the_end_token_is_trained_on(tokenizer)
    template = "<|user_start|>{{ messages[0].content }}<|user_end|>"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, return_dict=True)
    assert tokenizer.convert_ids_to_tokens(chat["input_ids"]) == ["<|user_start|>", "a", "<|user_end|>"]
    # `prepare` reads with this one.
    ours = Tokenizer.find(tmp_path)
    assert ours.decode(ours.encode("a<|bos|><|output_end|>")) == "a<|bos|><|output_end|>"
    assert ours.agrees_with(Tokenizer.find(data))


def test_an_old_export_is_mended_by_exporting_it_again(tmp_path):
    assert_the_end_token_is_trained_on(exported_tokenizer(open_model(str(STORED / "v4/export")), tmp_path))


@pytest.mark.parametrize(
    ("more_specials", "settings", "padding"),
    [
        (["<repo_name>", "<empty_output>"], {}, "<empty_output>"),  # as SmolLM2
        (["<empty_output>"], {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}, "<empty_output>"),
        (["<|right_pad_id|>", "<|reserved_0|>", "<scratchpad>"], {}, "<|right_pad_id|>"),  # as Llama 3
        (["<|reserved_0|>", "<|image_pad|>"], {"chat_template": "<|image_pad|>"}, "<|reserved_0|>"),
        (["<|reserved_0|>"], {"pad_token": "<|im_start|>"}, "<|im_start|>"),
        ([], {"pad_token": SPECIALS[0]}, None),
    ],
)
def test_an_imported_tokenizer_never_pads_with_its_end_token(tmp_path, more_specials, settings, padding):
    folder = save_folder(tmp_path / "source", specials=SPECIALS + more_specials)
    edit(folder, {"tokenizer_config.json": settings | {"split_special_tokens": True}})
    tokenizer = exported_tokenizer(open_model(str(folder)), tmp_path / "export")
    assert tokenizer.pad_token == padding
    assert Tokenizer.find(tmp_path / "export").agrees_with(Tokenizer.find(folder))
    if padding:
        assert_the_end_token_is_trained_on(tokenizer)


def test_a_tokenizer_that_was_saved_after_padding_with_its_end_token_no_longer_does(tmp_path):
    folder = save_folder(tmp_path / "source")
    used = transformers.AutoTokenizer.from_pretrained(folder)
    used.pad_token = used.eos_token
    used(["a", "a b c"], padding=True)
    used.save_pretrained(folder)
    assert exported_tokenizer(open_model(str(folder)), tmp_path / "export").pad_token is None
