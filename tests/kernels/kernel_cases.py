"""Inputs for the kernels' tests, and a float64 reference that shares no code with the read."""

import mmap
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Relative L2. The interpreter truncates to bf16 where a GPU rounds, which doubles the error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3 if DEVICE == "cuda" else 1.2e-2}
FLOATS = ("values", "router_logits", "gate_logits", "table")

# The interpreter computes in NumPy, which warns of the infinities and NaNs that the kernels rely on.
quiet_numpy = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclass
class Case:
    values: torch.Tensor
    router_logits: torch.Tensor
    gate_logits: torch.Tensor
    table: torch.Tensor
    rows: torch.Tensor
    top_k: int
    out_grad: torch.Tensor

    def run(self, read, frozen=(), **options):
        """The output and the gradients, by name. Detaching keeps each input's strides."""
        inputs = {name: getattr(self, name).detach().requires_grad_(name not in frozen) for name in FLOATS}
        out = read(*inputs.values(), self.rows, self.top_k, **options)
        wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        grads = torch.autograd.grad(out, list(wanted.values()), self.out_grad)
        return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}

    def expected(self):
        wide = {name: getattr(self, name).double() for name in (*FLOATS, "out_grad")}
        return replace(self, **wide).run(reference_read)

    def check(self, read, **options):
        results, expected = self.run(read, **options), self.expected()
        tolerance = max(TOLERANCE[self.values.dtype], TOLERANCE[self.table.dtype])
        for name, result in results.items():
            assert result.dtype == getattr(self, "values" if name == "out" else name).dtype, name
            assert_near(result, expected[name], max(tolerance, TOLERANCE[result.dtype]), name)
        return results


def make_case(tokens=70, heads=3, slots=6, width=32, top_k=2, row_count=11, dtype=torch.float32, device=DEVICE):
    """Rows are as uneven as words: row 0 takes about half of the tokens, and some rows may get none."""
    generator = torch.Generator(device).manual_seed(tokens)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    rows = (torch.rand(tokens, generator=generator, device=device) ** 4 * row_count).long()
    values, out_grad = normal(tokens, heads, width), normal(tokens, heads, width)
    table = normal(row_count, slots, width)
    return Case(values, normal(tokens, heads, slots), normal(tokens, heads), table, rows, top_k, out_grad)


def reference_read(values, router_logits, gate_logits, table, rows, top_k):
    """Weights over all slots. A slot is picked if fewer than top_k are ahead of it, by logit and then by index."""
    index = torch.arange(table.shape[1], device=table.device)
    mine, other = router_logits[..., :, None], router_logits[..., None, :]
    picked = ((other > mine) | ((other == mine) & (index[None, :] < index[:, None]))).sum(-1) < top_k
    if top_k == 1:
        weights = router_logits.softmax(-1) * picked
    else:
        scores = router_logits.sigmoid() * picked
        weights = scores / (scores.sum(-1, keepdim=True) + 1e-10)
    return values + 2 * gate_logits.sigmoid()[..., None] * (weights @ table[rows])


def assert_near(result, expected, tolerance, name=""):
    assert result.shape == expected.shape, name
    error = (result.double() - expected.double()).norm().item()
    # A gradient that cancels to nothing is compared absolutely.
    assert error <= tolerance * expected.double().norm().item() + 1e-6, f"{name} is off by {error:.3g}"


def untouched(*shape, dtype):
    """A huge uninitialised tensor. On a CPU, only the pages that are used take memory."""
    if DEVICE == "cuda":
        return torch.empty(shape, dtype=dtype, device=DEVICE)
    size = torch.Size(shape).numel() * dtype.itemsize
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve), dtype=dtype).view(shape)


def run_python(*arguments):
    """Run Python on this process's import path, without the interpreter."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
