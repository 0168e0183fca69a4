"""The model and Muon written straight from their definitions, in float64, sharing no code with the package."""

import math

import torch

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 2**-23).sqrt()


def rotary(x):
    """x [seq, head_dim], as complex numbers turned by minus the angle."""
    half = x.shape[1] // 2
    angle = torch.arange(len(x))[:, None] * (1 / 10000 ** (torch.arange(half) / half))
    turn = torch.complex(angle.cos().bfloat16().double(), -angle.sin().bfloat16().double())
    turned = torch.complex(x[:, :half], x[:, half:]) * turn
    return torch.cat([turned.real, turned.imag], 1)


def memory(weights, prefix, u, head, rows, config):
    logits = (u @ weights[prefix + "router"].T + weights[prefix + "router_bias"]).view(len(u), -1, config.slots)[
        :, head
    ]
    chosen = torch.zeros_like(logits).scatter(1, logits.argsort(descending=True, stable=True)[:, : config.top_k], 1)
    if config.top_k == 1:
        mix = logits.softmax(1) * chosen
    else:
        mix = logits.sigmoid() * chosen / ((logits.sigmoid() * chosen).sum(1, keepdim=True) + 1e-10)
    gate = 2 * (u[:, :32] @ weights[prefix + "gate"][head]).sigmoid()
    return gate[:, None] * (mix[:, :, None] * weights["table" if config.bigram_factor else prefix + "table"][rows]).sum(
        1
    )


def feed_forward(y, up, down):
    return (y @ up.T).relu() ** 2 @ down.T


def mixture(weights, prefix, y, config):
    """Every expert on every token, with the unchosen ones' input at zero."""
    scores = (y @ weights[prefix + "expert_router"].T).sigmoid()
    ranks = (scores + weights[prefix + "balance"]).argsort(descending=True, stable=True).argsort()
    scores = scores * (ranks < config.experts_per_token)
    experts = zip(scores.T, weights[prefix + "expert_up"], weights[prefix + "expert_down"], strict=True)
    out = sum(feed_forward(score[:, None] * y, up, down) for score, up, down in experts)
    if config.shared_experts:
        out = out + feed_forward(y, weights[prefix + "shared.up"], weights[prefix + "shared.down"])
    return out


def logits(weights, tokens, rows, config):
    """For one sequence of tokens, which read the table rows `rows`."""
    x = first = rms(weights["tied_embedding" if config.tied else "embedding"][tokens])
    behind = torch.arange(len(x))[:, None] - torch.arange(len(x))
    for layer in range(config.layers):
        block = f"blocks.{layer}."
        x = weights[block + "residual_scale"] * x + weights[block + "skip_scale"] * first
        u = rms(x)
        q, k, v = (
            (u @ weights[f"{block}attention.{name}"].T).split(config.head_dim, 1) for name in ("query", "key", "value")
        )
        if config.slots and layer % 2 == (config.layers - 1) % 2:
            v = [
                v[head] + memory(weights, block + "attention.memory.", u, head, rows, config) for head in range(len(v))
            ]
        heads = []
        for head in range(len(q)):
            shared = head * len(k) // len(q)
            scores = rms(rotary(q[head])) @ rms(rotary(k[shared])).T / math.sqrt(config.head_dim)
            heads.append(scores.masked_fill((behind < 0) | (behind > config.context), -math.inf).softmax(1) @ v[shared])
        x = x + torch.cat(heads, 1) @ weights[block + "attention.output"].T
        if config.experts:
            x = x + mixture(weights, block + "moe.", rms(x), config)
        else:
            x = x + feed_forward(rms(x), weights[block + "feed_forward.up"], weights[block + "feed_forward.down"])
    return 15 * torch.tanh(rms(x) @ weights["tied_embedding" if config.tied else "head"][: config.vocab_size].T / 15)


def muon_step(weight, grad, state, lr, momentum, decay):
    rows, columns = weight.shape
    state["m"] = momentum * state.get("m", 0) + (1 - momentum) * grad
    x = (1 - momentum) * grad + momentum * state["m"]
    x = x.T if rows > columns else x
    x = x / (1.02 * x.norm() + 1e-6)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.T if rows > columns else x
    state["s"] = 0.95 * state.get("s", 0) + 0.05 * x.square().mean(1 if rows >= columns else 0, keepdim=True)
    y = x / state["s"].clamp(min=1e-10).sqrt()
    update = y * x.norm() / y.norm().clamp(min=1e-10)
    return weight - lr * math.sqrt(max(1, rows / columns)) * (update + decay * weight * (update * weight >= 0))


def randomise(model, seed=0):
    """Weights under which every part of the model matters, unlike the initial ones."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            scale = 0.5 if name.endswith(("table", "embedding")) else parameter.shape[-1] ** -0.5
            parameter.copy_(scale * torch.randn(parameter.shape, generator=generator))
    return model
