"""Every change that we make to vLLM's behaviour. Each relies on the internals of the one version that is pinned.

On a GPU and on a CPU, in this file:

- `report_logprobs_before_top_p`: vLLM would renormalise them over the nucleus, and the trainer does not.
- `give_latent_norms_their_epsilon`: vLLM gives latent attention's inner norms another epsilon than transformers does.
- `let_workers_check_their_weights` adds the two methods in `checksums.py`, which also wraps a model's `load_weights`
  and its layers' quantising.
- `share_prefixes_to_the_token` chooses the scheduler in `forking.py`: vLLM's would share only whole blocks.
- `skip_the_vision_tower`: Qwen3.5's text model would refuse a multimodal folder's other weights.

Only on a CPU, in the files whose names start with `cpu`:

- `CompiledCpuPlatform` loads the kernels that we compiled, since the wheel has none, and needs no Triton.
- `multiply_few_rows_faster` makes up for the oneDNN products that those kernels lack, and switches on
  `base/cpu_products.py`.
- `repack_experts_after_updates`: the MoE kernel would read synced weights as if they were packed.
- `rotate_flat_heads`: the rotary kernel would misread latent attention's heads.
- `replace_kernel`: the delta net's kernel refuses float32.
- `replace_fp8_kernels`: vLLM's FP8 products need AMX, and it refuses them in float32.
- `skip_other_workers_experts`: with expert parallelism, the MoE kernels would take every expert for their own.
- `return_routes`: the runner would not say which experts it chose.
- `SleepingCpuWorker`: the worker would ignore sleep, and so hide a wrong order of turns.

To start sooner, in `starting.py` and `serve.py`:

- `copy_tokenizers_on_demand`: vLLM would copy the tokenizer for prompts that come as text, and ours do not.
- `repeat_dummy_rows`, `zero_the_cache_on_demand`: on a CPU it would draw every weight, and write to the whole cache.
- `serve.py` postpones Python's garbage collections, and on a CPU hides two packages that only a GPU needs.

`engines.py` and `guard.py` change nothing: they use vLLM's own registry of engines, and its `--middleware`.
"""

from functools import wraps
from typing import Any

from megatron_alive.rollout.vllm_plugin import ERASE_METHOD, LATENT_EPSILON_KEY, REPORT_METHOD


def report_logprobs_before_top_p() -> None:
    """Has each worker sample from the nucleus, but report log-probabilities of the whole tempered distribution.

    vLLM reports them before the temperature, or after top-p. Either would show as a gap to the trainer's.
    """
    # A CPU worker must import vLLM's samplers itself, after it has patched torch. So we wait for its sampler.
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(wrapper: Any, **options: Any) -> None:
        wrapper.worker.load_model(**options)
        if sampler := wrapper.worker.model_runner.sampler:  # Only the last pipeline stage has one.
            truncate_a_copy(sampler)
        if verifier := getattr(wrapper.worker.model_runner, "rejection_sampler", None):  # with speculative decoding
            verify_against_a_copy(verifier)

    # The class has no such method, and would pass the call on to its worker.
    setattr(WorkerWrapperBase, "load_model", load_model)  # noqa: B010


def truncate_a_copy(sampler: Any) -> None:
    """Both of vLLM's samplers apply top-p in place, and take log-probabilities from the logits that they return."""
    sample = sampler._sample_random

    def sample_from_a_copy(
        logits: Any, rows: Any, requests: Any, positions: Any, top_k: Any, top_p: Any, *rest: Any, **options: Any
    ) -> tuple[Any, Any]:
        truncated = logits if top_p is None else logits.clone()
        tokens, _ = sample(truncated, rows, requests, positions, top_k, top_p, *rest, **options)
        return tokens, logits

    sampler._sample_random = sample_from_a_copy


def verify_against_a_copy(verifier: Any) -> None:
    """Guesses are checked by another sampler, which also takes log-probabilities from the truncated logits."""
    states, verify = verifier.sampler.sampling_states, verifier._verify
    truncate, whole = states.apply_top_k_top_p, []

    def keep_and_truncate(logits: Any, rows: Any, requests: Any) -> Any:
        if (states.top_p.np[requests] < 1).any():
            whole.append(logits.clone())
        return truncate(logits, rows, requests)

    def verify_and_restore(*arguments: Any) -> tuple[Any, Any, Any]:
        logits, tokens, counts = verify(*arguments)
        return whole.pop() if whole else logits, tokens, counts

    states.apply_top_k_top_p, verifier._verify = keep_and_truncate, verify_and_restore


def let_workers_check_their_weights() -> None:
    """vLLM's own --worker-extension-cls takes one class, which is left for the user's."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from megatron_alive.rollout.vllm_plugin.checksums import erase_weights, report_weights

    setattr(WorkerWrapperBase, ERASE_METHOD, erase_weights)
    setattr(WorkerWrapperBase, REPORT_METHOD, report_weights)


def share_prefixes_to_the_token() -> None:
    """vLLM's --scheduler-cls cannot follow whether it schedules ahead, which it decides later. A user's still wins."""
    from vllm.config import SchedulerConfig

    named_class = SchedulerConfig.get_scheduler_cls

    def scheduler_class(config: Any) -> Any:
        from megatron_alive.rollout.vllm_plugin import forking

        if config.scheduler_cls:
            return named_class(config)
        return forking.AsyncForkingScheduler if config.async_scheduling else forking.ForkingScheduler

    SchedulerConfig.get_scheduler_cls = scheduler_class


def skip_the_vision_tower() -> None:
    """vLLM has a class for each kind of device, and this is the one that it will use."""
    from vllm.models.qwen3_5 import Qwen3_5ForCausalLMBase

    Qwen3_5ForCausalLMBase.hf_to_vllm_mapper.orig_to_new_prefix["model.visual."] = None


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
