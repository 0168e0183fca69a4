"""The plug-in with which vLLM serves a model whose rows depend on earlier tokens. vLLM finds it by an entry point."""


def register() -> None:
    """vLLM calls this in each of its processes, whatever it serves. So the model's class is only named."""
    from vllm import ModelRegistry

    ModelRegistry.register_model("MomeForCausalLM", f"{__name__}.model:MomeForCausalLM")
