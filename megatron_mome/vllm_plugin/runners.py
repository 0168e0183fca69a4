"""Where the plug-in is known to work."""

from typing import Any

# Each is a device and one of vLLM's model runners, on which `examples/check_vllm.py` has passed.
_CHECKED_RUNNERS = {("cpu", "V1")}
_OWN_CHECK = "mome_runner_checked"


def refuse_unchecked_runner(vllm_config: Any) -> None:
    """Refuse a device or model runner that neither we nor the user have checked."""
    device = vllm_config.device_config.device_type
    runner = "V2" if vllm_config.use_v2_model_runner else "V1"
    if (device, runner) not in _CHECKED_RUNNERS and not vllm_config.additional_config.get(_OWN_CHECK):
        raise ValueError(
            f"Rows that depend on earlier tokens have not been checked with vLLM's {runner} model runner on {device}. "
            "Run megatron-mome's examples/check_vllm.py on this export. If it passes, "
            f"""give vLLM --additional-config '{{"{_OWN_CHECK}": true}}'."""
        )
