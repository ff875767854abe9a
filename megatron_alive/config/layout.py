"""Checks which parallel layouts a model allows, and assigns its layers to pipeline stages."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise

from megatron_alive.config.schema import ParallelConfig, RolloutConfig
from megatron_alive.config.serving import feature_problems
from megatron_alive.models.adapters import Lora
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import distinct_layers

SUGGESTED_LAYOUTS = 3
PLAIN_SERVERS = RolloutConfig()


def stage_layers(layers: int, stages: int) -> list[int]:
    """Returns the number of layers in each pipeline stage.

    The first and last stages also hold the vocabulary, so spare layers go to the middle stages, and then to the first.
    """
    each, spare = divmod(layers, stages)
    counts = [each] * stages
    by_preference = [*range(1, stages - 1), 0]
    for stage in by_preference[:spare]:
        counts[stage] += 1
    return counts


def stage_ranges(layers: int, stages: int) -> list[range]:
    """Returns the numbers of each pipeline stage's layers."""
    return [range(*ends) for ends in pairwise(accumulate(stage_layers(layers, stages), initial=0))]


def layout_problems(parallel: ParallelConfig, architecture: Architecture) -> list[str]:
    """Returns what is wrong with the trainer's layout. The last message also suggests layouts that work."""
    problems = list(_broken_rules(parallel, architecture))
    if problems:
        nearest = "; or ".join(_as_overrides(layout) for layout in nearest_layouts(parallel, architecture))
        problems[-1] += f" The nearest layouts that work on {parallel.processes} process(es): {nearest}."
    return problems


def _as_overrides(layout: ParallelConfig) -> str:
    return " ".join(f"parallel.{key}={value}" for key, value in layout)


def valid_layouts(processes: int, architecture: Architecture) -> list[ParallelConfig]:
    """Returns every layout of so many processes that the model allows."""
    layouts = [
        ParallelConfig(tensor=tensor, pipeline=pipeline, expert=expert, data=processes // tensor // pipeline)
        for tensor in _divisors(math.gcd(processes, architecture.heads))
        for pipeline in _divisors(processes // tensor)
        for expert in _divisors(architecture.experts or 1)
    ]
    return [layout for layout in layouts if not any(_broken_rules(layout, architecture))]


def nearest_layouts(parallel: ParallelConfig, architecture: Architecture) -> list[ParallelConfig]:
    """Returns a few valid layouts with the same number of processes, the most similar first."""

    def distance(layout: ParallelConfig) -> float:
        return sum(abs(math.log(value / getattr(parallel, key))) for key, value in layout)

    return sorted(valid_layouts(parallel.processes, architecture), key=distance)[:SUGGESTED_LAYOUTS]


def architecture_problems(
    parallel: ParallelConfig,
    lora: Lora | None,
    server_tensor: int | None,
    architecture: Architecture,
    rollout: RolloutConfig = PLAIN_SERVERS,
) -> Iterator[str]:
    """Checks the trainer's layout and the servers', if there are any. That needs only the model's config.json."""
    yield from layout_problems(parallel, architecture)
    if lora and parallel.pipeline <= architecture.layers:
        yield from lora_problems(lora, parallel.pipeline, architecture)
    if server_tensor:
        yield from server_problems(server_tensor, architecture, rollout)


def lora_problems(lora: Lora, stages: int, architecture: Architecture) -> Iterator[str]:
    """Checks that every pipeline stage has something to train."""
    for layers in stage_ranges(architecture.layers, stages):
        if not any(lora.adapts(weight) for layer, _ in distinct_layers(architecture, layers) for weight in layer):
            yield (
                f"lora.targets is {sorted(lora.targets)}, but the pipeline stage with layers {layers[0]} to "
                f"{layers[-1]} has no such weights. Add a target."
            )
            return


def server_problems(tensor: int, architecture: Architecture, rollout: RolloutConfig = PLAIN_SERVERS) -> Iterator[str]:
    """Yields the reasons why vLLM cannot serve the model at this tensor-parallel size, in place of `rollout`'s own."""
    for problem in _tensor_rules(tensor, architecture):
        yield f"rollout.tensor is {tensor}, which {problem}."
    if architecture.features.qk_norm == "all_heads" and tensor > 1:
        yield f"rollout.tensor is {tensor}, but vLLM cannot split this model's norm over all heads. Set it to 1."
    if architecture.features.sinks and tensor > architecture.kv_heads:  # vLLM's gpt-oss does not repeat them.
        yield f"rollout.tensor is {tensor}, which is more than the model's {architecture.kv_heads} key-value heads."
    if architecture.experts and architecture.mlp_size % tensor:
        yield f"rollout.tensor is {tensor}, which does not divide the experts' width of {architecture.mlp_size}."
    yield from feature_problems(tensor, architecture, rollout)


def _broken_rules(parallel: ParallelConfig, architecture: Architecture) -> Iterator[str]:
    for problem in _tensor_rules(parallel.tensor, architecture):
        yield f"parallel.tensor is {parallel.tensor}, which {problem}."
    if parallel.pipeline > architecture.layers:
        yield f"parallel.pipeline is {parallel.pipeline}, but the model has only {architecture.layers} layers."
    expert = parallel.expert
    stage_ranks = parallel.tensor * parallel.data
    if expert > 1 and not architecture.experts:
        yield f"parallel.expert is {expert}, but the model is dense: it has no experts to spread."
        return
    if architecture.experts % expert:
        yield f"parallel.expert is {expert}, which does not divide the model's {architecture.experts} experts."
    if stage_ranks % expert:
        yield f"parallel.expert is {expert}, which does not divide parallel.tensor × parallel.data ({stage_ranks})."


def _tensor_rules(tensor: int, architecture: Architecture) -> Iterator[str]:
    """Yields what is wrong with a tensor-parallel size, as clauses that follow the word "which"."""
    features = architecture.features
    query_heads = architecture.heads * (2 if features.output_gate else 1)  # A gate is projected as a query is.
    if architecture.heads % tensor:
        yield f"does not divide the model's {architecture.heads} attention heads"
    elif architecture.kv_heads % tensor and tensor % architecture.kv_heads:
        yield f"is neither a divisor nor a multiple of the model's {architecture.kv_heads} key-value heads"
    elif (query_heads + 2 * architecture.kv_heads) * architecture.head_size % tensor:
        yield "does not divide the width of the model's joined query, key and value projection"
    if architecture.dense_size % tensor:
        yield f"does not divide the model's MLP width of {architecture.dense_size}"
    if features.shared_size % tensor:
        yield f"does not divide the shared expert's width of {features.shared_size}"
    if features.delta_net and features.delta_net.key_heads % tensor:
        yield f"does not divide the {features.delta_net.key_heads} key heads of the model's delta nets"
    latent = features.latent
    if latent and math.gcd(latent.query_rank or 0, latent.key_value_rank + latent.rotary_size) % tensor:
        yield "does not divide the widths of the model's latent vectors"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
