import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from runs import open_session


@pytest.fixture
def counter(monkeypatch):
    counter, compile_with = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_with(call, backend=counter, **options))
    torch._dynamo.reset()
    return counter


def losses_up_to(step, session):
    return [result.loss for result in session.steps(step)]


def test_blocks_compile_whole_and_once_while_the_working_set_changes(data, tmp_path, counter):
    compiled, eager = (open_session(data, tmp_path, train__compile=choice) for choice in ("true", "false"))
    assert losses_up_to(4, compiled) == losses_up_to(4, eager)
    assert counter.frame_count == 2  # a block with memory, and one without
    assert compiled.validate() == eager.validate()
    assert counter.frame_count == 4


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"train__recompute": True}, {"memory__fetch": "slots"}])
def test_blocks_with_experts_compile_in_pieces_once(data, tmp_path, counter, changes):
    changes |= {"moe__experts": 4, "train__dtype": "bf16"}
    compiled, eager = (open_session(data, tmp_path, train__compile=choice, **changes) for choice in ("true", "false"))
    assert losses_up_to(1, compiled) == losses_up_to(1, eager)
    frames = counter.frame_count
    assert losses_up_to(4, compiled) == pytest.approx(losses_up_to(4, eager), rel=1e-3)
    assert counter.frame_count == frames > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model__backbone": "llama", "memory__router": "value"},
        {"model__backbone": "qwen3", "memory__kind": "stem"},
        {"memory__router": "random", "memory__injection": "hidden"},
        {"memory__kind": "engram", "memory__layers": "0,2", "memory__convolution": True},
        {"memory__kind": "ngram", "model__copy_window": 8, "train__softmax_groups": 4},
        {"memory__kind": "bigram", "bank__mode": "content", "bank__entries": 100},
    ],
    ids=str,
)
def test_every_kind_of_block_compiles_whole_and_once(data, tmp_path, counter, changes):
    compiled, eager = (open_session(data, tmp_path, train__compile=choice, **changes) for choice in ("true", "false"))
    assert losses_up_to(3, compiled) == pytest.approx(losses_up_to(3, eager), rel=1e-5)
    assert counter.frame_count == 2
