from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 40  # 0 considers every token
    seed: int = 0
