"""Which layouts can run."""

import importlib.util

from megatron_mome.settings.fields import SettingsError, divisors
from megatron_mome.settings.schema import Settings


def engine_name(settings: Settings, ranks: int) -> str:
    parallel = settings.parallel
    if parallel.engine != "auto":
        return parallel.engine
    if parallel.zero > 1:
        return "deepspeed"
    return "megatron" if ranks > 1 else "single"


def explicit_split(settings: Settings) -> list[int]:
    """The layers of each chunk as `parallel.split` gives them; empty if it does not."""
    parallel, layers = settings.parallel, settings.model.layers
    words = parallel.split.strip("[] ").replace(",", " ").split()
    sizes = [int(word) for word in words if word.isdecimal()]
    chunks = parallel.pipeline * parallel.interleave
    if words and not (len(sizes) == len(words) == chunks and sum(sizes) == layers and all(sizes[:-1])):
        raise SettingsError(
            f"parallel.split={parallel.split} must give {chunks} counts (parallel.pipeline x parallel.interleave) that "
            f"add up to model.layers={layers}, of which only the last may be 0. Leave it out for a balanced split."
        )
    return sizes


def check_layout(settings: Settings, ranks: int) -> None:
    _check_engine(settings, ranks)
    parallel, experts = settings.parallel, settings.moe.experts
    _require_divides("parallel.pipeline", parallel.pipeline, ranks, "ranks")
    _require_divides("parallel.table", parallel.table or ranks, ranks, "ranks")
    replicas = ranks // parallel.pipeline
    if parallel.expert > 1 and not experts:
        raise SettingsError(f"parallel.expert={parallel.expert} needs experts; set moe.experts, or leave it at 1.")
    _require_divides("parallel.expert", parallel.expert, replicas, "ranks of a stage")
    _require_divides("parallel.expert", parallel.expert, experts, "experts of moe.experts")
    if replicas > settings.train.batch_rows:
        raise SettingsError(
            f"train.batch_rows={settings.train.batch_rows} leaves some of the {replicas} ranks of a stage without a "
            "row; raise it or use fewer ranks."
        )
    if parallel.interleave > 1 and parallel.pipeline == 1:
        raise SettingsError(f"parallel.interleave={parallel.interleave} needs parallel.pipeline above 1.")
    if parallel.pipeline * parallel.interleave > settings.model.layers + 1:
        raise SettingsError(
            f"parallel.pipeline={parallel.pipeline} x parallel.interleave={parallel.interleave} makes more chunks than "
            f"model.layers={settings.model.layers} and the head can fill; lower one."
        )
    explicit_split(settings)
    conflicts = {
        f"parallel.pipeline={parallel.pipeline}": parallel.pipeline > 1,
        "parallel.zero=3": parallel.zero == 3,
        "train.recompute=true": settings.train.recompute,
    }
    for conflict, present in conflicts.items():
        if present and settings.memory.kind != "none" and settings.memory.fetch == "slots":
            raise SettingsError(
                f"memory.fetch=slots puts a collective in each memory layer, which {conflict} cannot order; "
                "use memory.fetch=rows."
            )


def _check_engine(settings: Settings, ranks: int) -> None:
    parallel, engine = settings.parallel, engine_name(settings, ranks)
    if engine == "single" and ranks > 1:
        raise SettingsError(f"parallel.engine=single cannot run on {ranks} ranks; use megatron, or one process.")
    if engine != "deepspeed" and parallel.zero > 1:
        raise SettingsError(f"parallel.zero={parallel.zero} needs parallel.engine=deepspeed, not {engine}.")
    if engine == "deepspeed":
        if parallel.zero == 3 and settings.train.compile == "true":
            raise SettingsError("train.compile=true cannot follow weights that parallel.zero=3 frees; use auto.")
        if settings.train.freeze != "none":
            raise SettingsError(
                "train.freeze=backbone leaves DeepSpeed nothing to shard; use parallel.engine=megatron with "
                "parallel.zero=1, and parallel.pipeline if the weights do not fit."
            )
        if parallel.zero == 0:
            raise SettingsError("parallel.zero=0 is not for the deepspeed engine; use 1, 2 or 3, or megatron.")
        for key, size in {"parallel.pipeline": parallel.pipeline, "parallel.expert": parallel.expert}.items():
            if size > 1:
                raise SettingsError(f"{key}={size} needs parallel.engine=megatron, with parallel.zero at 0 or 1.")
        if not importlib.util.find_spec("deepspeed"):
            raise SettingsError(
                f"parallel.engine=deepspeed (parallel.zero={parallel.zero}) needs DeepSpeed; "
                'run pip install ".[deepspeed]" in the clone.'
            )
    if settings.optim.adam == "apex":
        if engine == "deepspeed":
            raise SettingsError("optim.adam=apex is for the single and megatron engines; use optim.adam=torch.")
        # amp_C is apex's CUDA extension; the `apex` on PyPI is another project.
        if not (importlib.util.find_spec("apex") and importlib.util.find_spec("amp_C")):
            raise SettingsError(
                "optim.adam=apex needs NVIDIA apex with its CUDA extensions, built from github.com/NVIDIA/apex "
                "(the `apex` on PyPI is another project). Or use optim.adam=torch, which is fused too."
            )


def _require_divides(key: str, size: int, count: int, things: str) -> None:
    if count % size:
        raise SettingsError(f"{key}={size} does not divide the {count} {things}; try one of {divisors(count)}.")
