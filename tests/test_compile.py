import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from runs import open_session


@pytest.mark.parametrize("changes", [{}, {"moe__experts": 4, "train__dtype": "bf16", "train__recompute": True}])
def test_blocks_compile_whole_and_once_while_the_working_set_changes(data, tmp_path, monkeypatch, changes):
    counter, compile_with = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_with(call, backend=counter, **options))
    torch._dynamo.reset()
    compiled, eager = (open_session(data, tmp_path, train__compile=choice, **changes) for choice in ("true", "false"))
    assert [result.loss for result in compiled.steps(4)] == [result.loss for result in eager.steps(4)]
    assert counter.frame_count == 2  # a block with memory, and one without
    assert compiled.validate() == eager.validate()
    assert counter.frame_count == 4
