"""Makes vLLM's latent attention compute what transformers' and the trainer's do."""

from functools import wraps
from typing import Any

from megatron_alive.rollout.vllm_plugin import LATENT_EPSILON_KEY


def give_latent_norms_their_epsilon() -> None:
    """vLLM gives them `rms_norm_eps`. GLM's attention classes derive from these two."""
    from vllm.model_executor.models import deepseek_v2

    for kind in (deepseek_v2.DeepseekV2Attention, deepseek_v2.DeepseekV2MLAAttention):
        _set_epsilon_when_built(kind)


def _set_epsilon_when_built(kind: Any) -> None:
    build = kind.__init__

    @wraps(build)
    def build_and_set(attention: Any, vllm_config: Any, config: Any, *arguments: Any, **options: Any) -> None:
        build(attention, vllm_config, config, *arguments, **options)
        for name in ("q_a_layernorm", "kv_a_layernorm"):
            if hasattr(attention, name):  # Queries need not have a latent.
                getattr(attention, name).variance_epsilon = getattr(config, LATENT_EPSILON_KEY)

    kind.__init__ = build_and_set
