"""Check that vLLM computes what transformers does from an export. Run it where vLLM is installed.

python examples/check_vllm.py EXPORT ['{"enforce_eager": true}']

The JSON has further options of `vllm.LLM`. Prompts run together, in chunks, and then again from the prefix cache.
"""

import json
import os
import sys

# nanochat rounds its rotary table to bf16. The compiler would skip that, which moves log-probabilities by about 1e-3.
os.environ.setdefault("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1")

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from vllm import LLM, SamplingParams

NEW_TOKENS = 12
CACHE_BLOCK = 128  # tokens in a block of vLLM's cache on a CPU
# Of log-probabilities. In 16 bits, rounding changes a few of a router's picks, so only the median error counts.
LARGEST_IN_FP32, MEDIAN_IN_16_BITS = 1e-3, 5e-2


def plain_log_probabilities(folder, prompts):
    """Return [NEW_TOKENS, vocabulary] for each prompt, as transformers continues it greedily."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    model.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, return_dict_in_generate=True)
    results = [model.generate(torch.tensor([ids]), output_logits=True) for ids in prompts]
    return [torch.cat(result.logits).log_softmax(-1) for result in results]


def main(folder, more_options="{}"):
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    options = {
        "dtype": "float32",
        "max_model_len": min(config.max_position_embeddings, 320),
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "additional_config": {"mome_runner_checked": True},
    } | json.loads(more_options)

    longest = options["max_model_len"] - NEW_TOKENS
    text = torch.randint(config.vocab_size, (2 * longest,), generator=torch.manual_seed(0)).tolist()
    first = [text[-1:], text[-7:], text[longest:][: longest // 2], text[:longest]]
    # These begin as the first do. The last parts from its twin just after a block of the cache.
    second = [*first[1:], text[: min(CACHE_BLOCK, longest - 7)] + text[-7:]]
    # vLLM changes the export's class, so transformers goes first.
    expected = plain_log_probabilities(folder, first + second)

    server = LLM(folder, trust_remote_code=True, **options)
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    results = []
    for prompts in (first, second):
        results += server.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)

    errors, same = [], 0
    for result, rows in zip(results, expected, strict=True):
        answer = result.outputs[0]
        for token, served, row in zip(answer.token_ids, answer.logprobs, rows, strict=True):
            errors += [served[token].logprob - row[token], served[token].logprob - row.max()]
            if token != row.argmax():
                break  # From here on, the two continue different texts.
            same += 1
    errors = torch.stack(errors).abs()
    cached = sum(result.num_cached_tokens for result in results)
    print(f"{same} of {len(results) * NEW_TOKENS} tokens are the same. The prefix cache gave {cached} tokens.")
    print(f"Errors of log-probabilities: median {errors.median():.1e}, largest {errors.max():.1e}.")
    if options["enable_prefix_caching"] and longest > CACHE_BLOCK and not cached:
        sys.exit("The prefix cache was never used, so it is unchecked.")
    passed = errors.max() < LARGEST_IN_FP32 if options["dtype"] == "float32" else errors.median() < MEDIAN_IN_16_BITS
    sys.exit(0 if passed else "vLLM does not compute this model.")


if __name__ == "__main__":
    main(*sys.argv[1:])
