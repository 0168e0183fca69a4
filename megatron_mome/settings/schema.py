"""Every setting of a run, with its default, meaning and range. Defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from megatron_mome.model import built_in  # noqa: F401 (it registers our parts)
from megatron_mome.model.parts import registered_parts, setting
from megatron_mome.settings.bank import BankSettings
from megatron_mome.settings.data import DataSettings
from megatron_mome.settings.fields import part_key


@dataclass(frozen=True)
class RunSettings:
    dir: str = setting("", "The folder for the run's checkpoints and records; if empty, runs/RECIPE")
    seed: int = setting(42, "The seed of the initial weights and of the order of the sequences", most=2**63 - 1)
    stop_after: int = setting(0, "Save and stop at this step, with the schedule unchanged; 0 runs to the end")
    init_from: str = setting("", "A run, checkpoint, export or Hugging Face model whose weights a new run starts from")
    branch_from: str = setting(
        "", "A run or checkpoint that this run goes on from, with its optimizer, step and place in each data set"
    )
    timeout: float = setting(
        1800.0, "Seconds after which a rank that makes no progress ends the job", least=1, most=10**7
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "What the run computes on; auto takes a GPU where there is one"
    )
    plugins: tuple[str, ...] = setting((), "Python files or modules that define parts of your own; --plugin adds one")
    sample_prompt: str = setting("", "If set, a finished run prints its continuation of this text")
    trackers: tuple[Literal["wandb", "mlflow"], ...] = setting(
        (), "Experiment trackers that also get the metrics of each step"
    )
    tracker_wait: float = setting(20.0, "Most seconds that a job waits at its end for trackers to take the last steps")


@dataclass(frozen=True)
class ModelSettings:
    backbone: str = setting("nanochat", "The kind of transformer block, with its norms and feed-forward")
    layers: int = setting(12, "The number of transformer blocks", least=1)
    width: int = setting(0, "Channels of the hidden state; 0 is 64 x layers, rounded up to whole heads")
    head_dim: int = setting(128, "Channels of an attention head, and of a memory slot", least=2)
    heads: int = setting(0, "Query heads; 0 is as many as fill the width")
    kv_heads: int = setting(0, "Key/value heads; 0 is one for each query head, and fewer is grouped-query attention")
    hidden: int = setting(0, "Channels inside the dense feed-forward; 0 is the backbone's rule")
    tied: bool = setting(False, "Use one matrix as both the token embedding and the output head")
    vocab_size: int = setting(0, "Tokens that the model can predict; 0 follows the data")
    indexed_vocab: int = setting(0, "For a model whose vocabulary was resized: the size that its tables were made for")
    norm_eps: float = setting(0.0, "RMSNorm's epsilon; 0 is the backbone's")
    windows: str = setting(
        "L", "On nanochat, which layers attend to the whole context (L) or half of it (S), repeated, such as SSSL"
    )
    max_positions: int = setting(0, "The longest input that an export declares, if above the data's sequence length")
    rope_base: float = setting(10_000.0, "The base of the frequencies of the rotary position embedding", least=1)
    rope_scaling: tuple[float, ...] = setting(
        (), "Llama 3's rotary scaling: factor, low and high frequency factors and first context, as [8, 1, 4, 8192]"
    )
    copy_window: int = setting(
        0, "A copy head may predict a token by pointing at one of this many recent ones; 0 has no copy head", most=4096
    )


@dataclass(frozen=True)
class MemorySettings:
    """Memories, routers and indexers add their own settings to this section."""

    kind: str = setting("none", "The kind of memory; none is a plain transformer")
    layers: tuple[int, ...] = setting(
        (), "The layers with memory, from 0, such as [1, 15]; if empty, every other one, counted from the last"
    )
    router: str = setting("hidden", "What MoME's router looks at to pick slots")
    rows: str = setting("identity", "The indexer, which decides the row of a table that a token reads")
    groups: str = setting(
        "", "For memory.rows = grouped: the file from `mome groups`, or the MoME authors', that gives each token's row"
    )
    fetch: Literal["rows", "slots"] = setting(
        "rows", "What ranks send each other: whole rows before a step, or only the picked slots in each memory layer"
    )
    place: Literal["device", "host"] = setting(
        "device", "Where tables are kept; from host memory, a step's rows are copied to the device a step ahead"
    )


@dataclass(frozen=True)
class MoeSettings:
    experts: int = setting(0, "Routed experts in each feed-forward layer; 0 keeps it dense")
    top_k: int = setting(2, "Routed experts that a token uses", least=1)
    shared: int = setting(1, "Experts that every token uses")
    width: int = setting(
        0, "Hidden channels of an expert; 0 makes a token's experts cost what the dense feed-forward does"
    )
    balance_rate: float = setting(0.001, "How far each step moves the bias that evens out the experts' load")


@dataclass(frozen=True)
class TrainSettings:
    steps: int = setting(
        6450, "The run's length in optimizer steps, which the rates' schedule spans; 0 with a budget of tokens or FLOPs"
    )
    tokens: int = setting(0, "The run's length in tokens, in place of train.steps")
    flops: float = setting(0.0, "The run's length in FLOPs as the MoME paper counts them, in place of train.steps")
    cooldown: int = setting(
        0, "In place of train.steps: go on from run.branch_from for this many steps, while the rates fall to 0"
    )
    batch_rows: int = setting(256, "Sequences in a step, over all ranks: the global batch", least=1)
    micro_rows: int = setting(
        32, "Most sequences that a rank computes at once; a lower value takes less space, with the same result", least=1
    )
    document_mask: bool = setting(
        False, "Keep each token from seeing the other documents that are packed into its sequence"
    )
    dtype: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "The type that the model computes in; auto is bf16 on a GPU, fp32 on a CPU"
    )
    fp8: bool = setting(
        False, "Take the blocks' largest products in FP8, on a GPU that has it. Layouts then differ by its rounding"
    )
    compile: Literal["auto", "true", "false"] = setting(
        "auto", "Whether to use torch.compile; auto does so in bf16 on a GPU, unless parallel.zero is 3"
    )
    kernels: Literal["auto", "triton", "torch"] = setting(
        "auto", "Fused Triton kernels or plain PyTorch; auto is triton on a GPU or with TRITON_INTERPRET=1"
    )
    freeze: Literal["none", "backbone"] = setting(
        "none", "The weights that stay as they are; backbone trains only the memory and the layers that read the bank"
    )
    recompute: bool = setting(
        False, "Save space: keep only each block's input, and run the block again in the backward pass"
    )
    softmax_groups: int = setting(
        1, "Above 1, a step deals the vocabulary into random groups, and scores a target within its own", 1, most=256
    )
    full_softmax: float = setting(
        0.1, "With train.softmax_groups: the share of the steps, at the end, that score the whole vocabulary", most=1
    )


@dataclass(frozen=True)
class OptimSettings:
    scale: bool = setting(
        True, "Scale the learning rates with width and batch, and Muon's decay with depth, as the MoME paper does"
    )
    matrix_lr: float = setting(0.02, "Muon's learning rate, for attention, feed-forward, routers and gates")
    matrix_decay: float = setting(0.2, "Muon's weight decay, applied only where the update also shrinks the weight")
    embedding_lr: float = setting(0.3, "AdamW's learning rate for the token embedding")
    head_lr: float = setting(0.004, "AdamW's learning rate for the output head")
    table: Literal["adamw", "rowwise"] = setting(
        "adamw", "The tables' optimizer; rowwise has no momentum and one second moment a row, in a third of the space"
    )
    table_lr: float = setting(0.2, "The learning rate of the tables")
    table_decay: float = setting(0.001, "The weight decay of the tables")
    table_beta: float = setting(
        0.995, "The tables' second beta, by which the mean of squared gradients decays", most=0.99999
    )
    bank_lr: float = setting(0.01, "AdamW's learning rate for the embeddings and keys with which the bank is read")
    vector_lr: float = setting(0.02, "AdamW's learning rate for norm gains and router biases")
    backbone_scale: float = setting(
        1.0, "A factor on every learning rate outside the memory, to spare a pretrained model"
    )
    residual_lr: float = setting(0.005, "AdamW's learning rate for each block's scale on the residual stream")
    skip_lr: float = setting(
        0.5, "AdamW's learning rate for each block's scale on the embedding, and for the scale of bigram or ple"
    )
    warmup: float = setting(0.0, "Share of the steps, at the start, over which the learning rates rise", most=1)
    warmdown: float = setting(0.4, "Share of the steps, at the end, over which the learning rates fall to zero", most=1)
    clip: float = setting(0.0, "Clip the gradient to this global norm; 0 does not clip")
    adam: Literal["torch", "apex"] = setting("torch", "Whose fused AdamW updates the dense weights")
    max_skips: int = setting(10, "End the run after this many consecutive steps whose gradient is not finite", least=1)


@dataclass(frozen=True)
class EvalSettings:
    every: int = setting(500, "Steps between validations; 0 validates only at the end")
    tokens: int = setting(
        20_971_520, "Most tokens that a validation scores, rounded up to whole sequences; 0 takes them all"
    )
    core: str = setting("", "The CORE bundle, as a zip file or folder; if set, the run also scores CORE")
    core_every: int = setting(2000, "Steps between CORE scores; 0 scores only at the end")
    core_items: int = setting(500, "Most items of each CORE task during a run; 0 takes them all")


@dataclass(frozen=True)
class CheckpointSettings:
    every: int = setting(500, "Steps between checkpoints; 0 saves only when the run stops")
    keep: int = setting(2, "How many of the newest checkpoints are kept; 0 keeps all")
    keep_every: int = setting(0, "Also keep every checkpoint whose step is a multiple of this; 0 keeps no more")
    background: bool = setting(
        True, "Write checkpoints while training goes on, from a copy of each rank's share in host memory"
    )


@dataclass(frozen=True)
class ParallelSettings:
    engine: Literal["auto", "single", "megatron", "deepspeed"] = setting(
        "auto", "What runs the dense weights; auto is deepspeed for ZeRO 2 and 3, else megatron on several ranks"
    )
    zero: int = setting(1, "ZeRO level: 1 shards optimizer state, 2 also gradients, 3 also weights", most=3)
    table: int = setting(
        0, "Ranks over which one copy of a table is sharded; 0 is all, and 1 gives every rank a whole copy"
    )
    expert: int = setting(1, "Ranks over which one copy of the experts is spread", least=1)
    pipeline: int = setting(
        1, "Pipeline stages, among which the layers are divided; the ranks left over are data parallel", least=1
    )
    interleave: int = setting(1, "Chunks of layers on each stage; above 1, the interleaved schedule runs", least=1)
    split: tuple[int, ...] = setting((), "Layers in each chunk, such as [7, 6, 6, 5]; if empty, balanced by cost")


def _default_part_settings() -> dict[str, Any]:
    return {part_key(part, each.name): each.default for part in registered_parts() for each in fields(part)}


@dataclass(frozen=True)
class Settings:
    run: RunSettings = RunSettings()
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = ModelSettings()
    memory: MemorySettings = MemorySettings()
    bank: BankSettings = field(default_factory=BankSettings)
    moe: MoeSettings = MoeSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    parallel: ParallelSettings = ParallelSettings()
    # The settings of all registered parts, whether the model uses them or not, by `section.key`.
    parts: Mapping[str, Any] = field(default_factory=_default_part_settings)

    @property
    def last_step(self) -> int:
        """The step at which this command stops. A budget of tokens or FLOPs must have been turned into steps."""
        return min(self.train.steps, self.run.stop_after or self.train.steps)

    def flat(self) -> dict[str, Any]:
        """Return the values by `section.key`, as JSON would hold them."""
        values: dict[str, Any] = {}
        for section in SECTIONS:
            values |= {f"{section}.{key}": value for key, value in asdict(getattr(self, section)).items()}
            values |= {key: value for key, value in self.parts.items() if key.startswith(f"{section}.")}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


SECTIONS = tuple(section.name for section in fields(Settings) if section.name != "parts")
