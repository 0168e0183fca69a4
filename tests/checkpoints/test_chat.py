"""A model answers in its chat template: in `mome generate`, in `transformers serve`, and after the example tunes it."""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
import transformers
import typer
from typer.testing import CliRunner

from folders import edit, save_folder
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.export import export_model
from mome_launch.commands.generate import generate
from mome_launch.inference.convert import export_folder, import_run
from mome_launch.inference.generate import generate_text
from processes import free_port
from runs import ENV
from sources import random_source
from variants import VARIANTS

TEMPLATE = "<|im_start|>{{ messages[0].content }}<|im_end|>{{ '<|im_start|>' if add_generation_prompt }}"
CHAT = [{"role": "user", "content": "A name"}]


def transformers_answer(folder):
    """Return the tokenizer and six tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer, model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :].tolist()


def our_answer(folder, message="A name", most_tokens=6):
    options = ["--chat", "--temperature", "0", "--max-tokens", str(most_tokens), "--device", "cpu", "--json"]
    app = typer.Typer()
    app.command()(generate)
    done = CliRunner().invoke(app, [str(folder), message, *options], catch_exceptions=False)
    return json.loads(done.stdout)["text"]


def test_generate_answers_as_transformers_does(tmp_path):
    folder = save_folder(tmp_path / "model")
    with pytest.raises(CheckpointError, match="no chat template"):
        generate_text(folder, "A name", chat=True, device="cpu")

    tokenizer, tokens = transformers_answer(edit(folder, {"chat_template.jinja": TEMPLATE}))
    import_run(folder, tmp_path / "run")
    assert our_answer(folder) == our_answer(tmp_path / "run") == tokenizer.decode(tokens) != ""

    # Our code cannot compute this one, so transformers does.
    tokenizer, tokens = transformers_answer(edit(folder, {"config.json": {"hidden_act": "gelu"}}))
    assert our_answer(folder) == tokenizer.decode(tokens)


@pytest.mark.slow
def test_the_example_tunes_a_model_to_an_answer_that_stops(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/tune_to_chat.py"))
    base = save_folder(tmp_path / "base", specials=["<|endoftext|>", "<empty_output>"])
    edit(base, {"config.json": {"max_position_embeddings": 128}})
    example["main"](tmp_path / "chat", str(base), steps=60, learning_rate=2e-2)  # Its weights are random.
    before, after = (line for line in capsys.readouterr().out.splitlines() if " tuning, the answer" in line)
    assert "does not stop" in before and "answer stops" in after
    assert after.endswith(repr(our_answer(tmp_path / "chat/tuned", "What is the capital of Italy?", 40)))


@pytest.mark.slow
def test_transformers_serve_answers(data, tmp_path):
    export_model(
        random_source(data, context=64, **VARIANTS["engram_convolution"]), tmp_path / "plain", torch.float32, 10**9
    )
    edit(tmp_path / "plain", {"chat_template.jinja": "<|user_start|>{{ messages[0].content }}<|user_end|>"})
    folder = tmp_path / "served"
    export_folder(tmp_path / "plain", folder, transformers_serve=True)
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--trust-remote-code"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    env = ENV | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=None, trust_env=False)

    def first_choice(path, **request):
        while server.poll() is None:
            try:
                response = client.post(path, json={"model": str(folder), "max_tokens": 6, "temperature": 0, **request})
                return response.raise_for_status().json()["choices"][0]
            except httpx.ConnectError:
                time.sleep(0.2)
        pytest.fail("The server ended.")

    with subprocess.Popen(command, env=env) as server, client:
        try:
            completion = first_choice("/completions", prompt="A name")["text"]
            answer = first_choice("/chat/completions", messages=CHAT)["message"]["content"]
        finally:
            server.kill()
    tokenizer, tokens = transformers_answer(tmp_path / "plain")
    assert answer == tokenizer.decode(tokens, skip_special_tokens=True) != ""
    pipeline = transformers.pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu")
    assert "A name" + completion == pipeline("A name", max_new_tokens=6, do_sample=False)[0]["generated_text"]
