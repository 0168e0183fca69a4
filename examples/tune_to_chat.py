"""Add a memory to SmolLM2-135M, tune it with LoRA on a few chats, and get an answer that stops.

python examples/tune_to_chat.py [FOLDER [BASE_MODEL]]

It needs `pip install peft trl`. The text and the chats only show the steps, so put your own in their place.
"""

import pydoc_data.topics
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import mome_launch
from mome_data.prepare import prepare
from mome_launch.inference.convert import export_folder

# Each answer ends with the end token, from which the model learns to stop.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Spain": "Madrid", "Cuba": "Havana"}
MOST_TOKENS = 40


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def add_memory(base_model, folder):
    """Train a new table on some text, with the rest of the model frozen, and return the folder of its export."""
    (folder / "text.txt").write_text(pydoc_data.topics.topics["specialnames"], encoding="utf-8")
    prepare([folder / "text.txt"], folder / "data", tokenizer=base_model, seq_len=64, held_out_bytes=0, workers=1)
    places = {"run.init_from": base_model, "data.path": str(folder / "data"), "run.dir": str(folder / "run")}
    sizes = {"memory.layers": [1], "train.steps": 4, "train.batch_rows": 2, "train.micro_rows": 2}
    mome_launch.train("add_memory", places | sizes, quiet=True)
    export_folder(folder / "run", folder / "with-memory")
    return folder / "with-memory"


def tune(model, tokenizer, folder, steps, learning_rate):
    """Train LoRA on every linear layer and the table beside it, and return the model with both merged in."""
    chats = [
        {"prompt": question(country), "completion": [{"role": "assistant", "content": f"It is {city}."}]}
        for country, city in CAPITALS.items()
    ]
    options = SFTConfig(
        folder / "trainer",
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=learning_rate,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, target_modules="all-linear", modules_to_save=["table"])
    trainer = SFTTrainer(
        model, options, train_dataset=Dataset.from_list(chats), processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    return trainer.model.merge_and_unload().eval()


def show_answer(label, model, tokenizer):
    """Ask about a country that the chats do not have."""
    inputs = tokenizer.apply_chat_template(
        question("Italy"), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    ending = "stops" if tokens[-1] == tokenizer.eos_token_id else "does not stop"
    print(f"{label}, the answer {ending}: {tokenizer.decode(tokens, skip_special_tokens=True)!r}")


def main(folder="runs/chat", base_model="HuggingFaceTB/SmolLM2-135M", steps=12, learning_rate=1e-3):
    folder = Path(folder)
    folder.mkdir(parents=True)
    export = add_memory(base_model, folder)
    model = AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=True)
    tokenizer.chat_template = CHAT_TEMPLATE

    show_answer("Before tuning", model, tokenizer)
    model = tune(model, tokenizer, folder, steps, learning_rate)
    show_answer("After tuning", model, tokenizer)

    model.save_pretrained(folder / "tuned")
    tokenizer.save_pretrained(folder / "tuned")
    print(f'Try: mome generate {folder / "tuned"} "What is the capital of Greece?" --chat --temperature 0')


if __name__ == "__main__":
    main(*sys.argv[1:3])
