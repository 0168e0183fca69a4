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


def rms(x, gain=1, eps=2**-23):
    return gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rotary(x, backbone="nanochat", neighbours=False):
    """x [seq, head_dim], as complex numbers. nanochat turns them by minus the angle."""
    half = x.shape[1] // 2
    angle = torch.arange(len(x))[:, None] * (1 / 10000 ** (torch.arange(half) / half))
    turn = torch.complex(angle.cos().double(), angle.sin().double())
    if backbone == "nanochat":
        turn = torch.complex(angle.cos().bfloat16().double(), -angle.sin().bfloat16().double())
    turned = (torch.complex(x[:, ::2], x[:, 1::2]) if neighbours else torch.complex(x[:, :half], x[:, half:])) * turn
    return torch.cat([turned.real, turned.imag], 1)


def memory(weights, prefix, u, first, value, head, rows, config):
    """What one head gets."""
    row = weights["table" if config.indexer.name == "bigram" else prefix + "table"][rows]
    gate = 2 * (u[:, :32] @ weights[prefix + "gate"][head]).sigmoid()[:, None]
    if config.memory_kind != "mome":
        return gate * row[:, head]
    if config.router.name == "value":
        logits = value @ weights[prefix + "router"].T + weights[prefix + "router_bias"]
    elif config.router.name == "random":
        logits = (u @ weights[prefix + "fixed_router"].T).split(config.slots, 1)[head]
    else:
        logits = (first if config.router.name == "token" else u) @ weights[prefix + "router"].T
        logits = (logits + weights[prefix + "router_bias"]).split(config.slots, 1)[head]
    chosen = torch.zeros_like(logits).scatter(1, logits.argsort(descending=True, stable=True)[:, : config.top_k], 1)
    if config.top_k == 1:
        mix = logits.softmax(1) * chosen
    else:
        mix = logits.sigmoid() * chosen / ((logits.sigmoid() * chosen).sum(1, keepdim=True) + 1e-10)
    return gate * (mix[:, :, None] * row).sum(1)


def engram_rows(weights, tokens, index, config):
    """[seq, heads] for the memory layer of this index, in Python's integers."""
    ids = weights["groups"][tokens].tolist() if config.indexer.canonical else tokens.tolist()
    orders, heads = config.indexer.orders, config.indexer.hash_heads
    ids = [int(weights["filler"])] * (orders - 1) + ids
    primes, multipliers = weights["head_sizes"].flatten().tolist(), weights["multipliers"][index].tolist()

    def row(place, head):
        mixed, number = 0, index * (orders - 1) * heads + head
        for back in range(head // heads + 2):
            mixed ^= ids[place - back] * multipliers[back]
        return sum(primes[:number]) + mixed % primes[number]

    return torch.tensor([[row(at, head) for head in range((orders - 1) * heads)] for at in range(orders - 1, len(ids))])


def engram(weights, prefix, x, rows, config):
    read, eps = weights["table"][rows].flatten(1), config.norm_eps
    key = rms(read @ weights[prefix + "memory_key"].T, weights[prefix + "key_gain"], eps)
    score = (rms(x, weights[prefix + "query_gain"], eps) * key).sum(1, keepdim=True) / math.sqrt(config.width)
    u = (score.sign() * score.abs().sqrt()).sigmoid() * (read @ weights[prefix + "memory_value"].T)
    if not config.memory.convolution:
        return u
    normed = rms(u, weights[prefix + "convolution_gain"], eps)
    behind = torch.arange(len(u))[:, None] - torch.arange(len(u))
    shifts = [(behind == (3 - tap) * config.indexer.orders).double() for tap in range(4)]
    total = sum(shift @ normed * weights[prefix + "convolution"][:, tap] for tap, shift in enumerate(shifts))
    return u + total * total.sigmoid()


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


def attention(weights, prefix, u, first, rows, kind, window, config, neighbours):
    q, k, v = ((u @ weights[prefix + name].T).split(config.head_dim, 1) for name in ("query", "key", "value"))
    if kind == "value" or (kind == "mome" and config.memory.injection == "value"):
        v = [
            each + memory(weights, prefix + "memory.", u, first, each, head, rows, config)
            for head, each in enumerate(v)
        ]

    def placed(x, name):
        if config.backbone.name == "nanochat":
            return rms(rotary(x))
        x = rms(x, weights[prefix + name], config.norm_eps) if config.backbone.name == "qwen3" else x
        return rotary(x, config.backbone.name, neighbours)

    behind = torch.arange(len(u))[:, None] - torch.arange(len(u))
    heads = []
    for head in range(len(q)):
        shared = head * len(k) // len(q)
        scores = placed(q[head], "query_gain") @ placed(k[shared], "key_gain").T / math.sqrt(config.head_dim)
        heads.append(scores.masked_fill((behind < 0) | (behind > window), -math.inf).softmax(1) @ v[shared])
    return torch.cat(heads, 1) @ weights[prefix + "output"].T


def with_copies(weights, x, tokens, out, config):
    """Log-probabilities in which the head weighs 1, and each recent token the exponential of its score."""
    scorer = x @ weights["copy_head.scorer"].T + weights["copy_head.scorer_bias"]
    mixed = []
    for now, (head, numbers) in enumerate(zip(out.softmax(1), scorer, strict=True)):
        places = range(max(0, now + 1 - config.copy_window), now + 1)
        features = []
        for place in places:
            matches = [n <= place and tokens[place - n : place] == tokens[now + 1 - n : now + 1] for n in (1, 2, 3)]
            features.append([-math.log(now - place + 1), 1, *matches])
        scores = torch.tensor(features, dtype=torch.float64) @ (numbers + torch.tensor([0, -6, 2, 2, 2]))
        weight = head.index_add(0, torch.tensor([tokens[place] for place in places]), scores.exp())
        mixed.append((weight / weight.sum()).log())
    return torch.stack(mixed)


def logits(weights, tokens, rows, config, neighbours=False):
    """For one sequence of tokens, which read the table rows `rows`. The authors' Llama rotates `neighbours`."""
    nanochat = config.backbone.name == "nanochat"
    x = weights["tied_embedding" if config.tied else "embedding"][tokens]
    first = rms(x)
    x = first if nanochat else x

    def normed(x, name):
        return rms(x, weights.get(name, 1), config.norm_eps)

    for layer in range(config.layers):
        block, window = f"blocks.{layer}.", math.inf
        present = layer in config.memory_at if config.memory_at else layer % 2 == (config.layers - 1) % 2
        kind = config.memory_kind if present else "none"
        if nanochat:
            x = weights[block + "residual_scale"] * x + weights[block + "skip_scale"] * first
            short = (config.windows * 9)[layer] == "S" and layer != config.layers - 1
            window = config.context // 2 if short else config.context
        if kind == "ple":
            x = x + weights[block + "memory.memory_scale"] * weights[block + "memory.table"][rows, 0]
        elif kind == "engram":
            own_rows = engram_rows(weights, tokens, config.memory_layers.index(layer), config)
            x = x + engram(weights, block + "memory.", x, own_rows, config)
        elif kind == "ngram":
            read = weights["table"][engram_rows(weights, tokens, config.memory_layers.index(layer), config), 0]
            gates = 2 * (normed(x, block + "attention_gain") @ weights[block + "memory.gate"].T).sigmoid()
            x = x + torch.einsum("tr,trc->tc", gates, read)
        elif kind == "bigram" or (kind == "mome" and config.memory.injection == "hidden"):
            u, heads = normed(x, block + "attention_gain"), config.heads if kind == "bigram" else config.kv_heads
            read = [memory(weights, block + "memory.", u, first, None, head, rows, config) for head in range(heads)]
            x = x + weights.get(block + "memory.memory_scale", 1) * torch.cat(read, 1)
        u = normed(x, block + "attention_gain")
        x = x + attention(weights, block + "attention.", u, first, rows, kind, window, config, neighbours)
        y, dense = normed(x, block + "feed_forward_gain"), block + "feed_forward."
        if config.experts:
            x = x + mixture(weights, block + "moe.", y, config)
        elif nanochat:
            x = x + feed_forward(y, weights[dense + "up"], weights[dense + "down"])
        else:
            gate = y @ weights[dense + "swish"].T
            up = weights[dense + "table"][rows, 0] if kind == "stem" else y @ weights[dense + "up"].T
            x = x + (gate * gate.sigmoid() * up) @ weights[dense + "down"].T
    x = normed(x, "final_gain")
    out = x @ weights["tied_embedding" if config.tied else "head"][: config.vocab_size].T
    out = 15 * torch.tanh(out / 15) if nanochat else out
    return with_copies(weights, x, tokens.tolist(), out, config) if config.copy_window else out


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
            name = name.removesuffix(".weight")
            if name == "groups":
                parameter.copy_(torch.randperm(len(parameter), generator=generator) // max(2, model.config.group_size))
            if not parameter.is_floating_point():
                continue
            scale = 0.5 if name.endswith(("table", "embedding")) else parameter.shape[-1] ** -0.5
            parameter.copy_(scale * torch.randn(parameter.shape, generator=generator) + name.endswith("gain"))
    return model
