"""The modelled time of a step's generation, and of its weight sync.

Generation is bound by latency. The roles follow each other, each lasts as long as its longest output, and every
decoding step reads the weights and the KV cache once.
"""

import math

from megatron_alive.config.run_models import RunModel, run_models
from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan.disk import DTYPE_BYTES
from megatron_alive.plan.gpus import Speeds
from megatron_alive.plan.memory import parameter_counts, server_memory
from megatron_alive.plan.workload import Turn, Workload, evaluation_turns
from megatron_alive.process.sharing import Sharing

# Outputs' lengths are spread evenly, up to this fraction either side of their mean, and within their limit.
LENGTH_SPREAD = 0.7
# A turn is cut into so many slices, each with a constant batch.
SLICES = 10
# So many rounds settle how many steps are being played at once.
REFINEMENTS = 4
# The fraction of a GPU's memory bandwidth that the small kernels of decoding reach, against those of training.
DECODING_EFFICIENCY = 0.7
# What each decoding step takes besides: for a layer's kernels, for its two all-reduces, and for a sequence on the host.
LAYER_SECONDS = 60e-6
ALL_REDUCE_SECONDS = 20e-6
SEQUENCE_SECONDS = 15e-6
# A weight sync's Python and HTTP for each layer, and the bytes a second that are written to files and read back.
SYNC_LAYER_SECONDS = 0.02
FILE_RATE = 1.5e9


def generation_seconds(
    config: Config,
    architecture: Architecture,
    workload: Workload,
    speeds: Speeds,
    cache_tokens: float,
    steps: float = 1,
) -> float:
    """Returns the time that a step takes to play, while so many `steps` are. A second model is taken to be as large."""
    models = run_models(config)
    seconds = 0.0
    for turn in workload.turns:
        model = models[-1] if turn.role == "constructor" else models[0]
        # Outputs that share a prefix stay on one server.
        prefixes = math.ceil(steps * workload.records * turn.prefixes / server_count(model))
        seconds += _turn_seconds(config, architecture, speeds, turn, prefixes / turn.prefixes, cache_tokens)
    return seconds


def lagging_generation_seconds(
    config: Config,
    architecture: Architecture,
    workload: Workload,
    speeds: Speeds,
    cache_tokens: float,
    update: float,
    publish: float,
) -> float:
    """Returns the servers' time for each step, if they play up to `rollout.max_staleness` steps ahead.

    A step is played, trained and published, and only then does another start. So `max_staleness` + 1 steps go round,
    and those that are being played share the servers' batches.
    """
    if config.objective.filter_groups or not workload.turns:  # A step starts only when the one before is played.
        return generation_seconds(config, architecture, workload, speeds, cache_tokens)
    going_round = config.rollout.max_staleness + 1
    playing = 1.0
    for _ in range(REFINEMENTS):
        # Each publish freezes the requests, whose cache is then computed again.
        cached = playing * workload.tokens.sampled / 2 / server_count(run_models(config)[0])
        pause = publish + _arithmetic_seconds(config, architecture, speeds, cached)
        play = generation_seconds(config, architecture, workload, speeds, cache_tokens, playing) + playing * pause
        playing = max(1.0, going_round * play / (play + update + publish))
    return (play + update + publish) / going_round - publish


def evaluation_seconds(config: Config, architecture: Architecture, speeds: Speeds, cache_tokens: float) -> float:
    """Returns the time of one evaluation, whose sets are answered one after another."""
    servers = max(1, server_count(run_models(config)[0]))
    turns = evaluation_turns(config)
    return sum(_turn_seconds(config, architecture, speeds, turn, 1 / servers, cache_tokens) for turn in turns)


def sync_seconds(config: Config, architecture: Architecture, speeds: Speeds, sharing: Sharing, gpus: int) -> float:
    """Returns the time in which rank 0 gathers the weights and sends them to the servers, in a run on `gpus` GPUs."""
    if not config.generates:
        return 0.0
    model_bytes = parameter_counts(architecture).total * DTYPE_BYTES[config.model.dtype]
    seconds = architecture.layers * SYNC_LAYER_SECONDS
    if config.parallel.processes > 1:
        seconds += model_bytes / speeds.among(config.parallel.processes)
    return seconds + model_bytes / (FILE_RATE if sharing.transport == "files" else speeds.among(gpus))


def server_count(model: RunModel) -> int:
    return model.servers + len(model.given_urls)


def _turn_seconds(
    config: Config, architecture: Architecture, speeds: Speeds, turn: Turn, records: float, cache_tokens: float
) -> float:
    outputs = records * turn.outputs
    prompt_tokens = records * turn.prefixes * turn.prefix_tokens + outputs * turn.own_prompt_tokens
    seconds = _arithmetic_seconds(config, architecture, speeds, prompt_tokens)
    seconds += _all_reduce_seconds(config, architecture, speeds, prompt_tokens)

    spread = min(LENGTH_SPREAD * turn.mean_tokens, turn.max_tokens - turn.mean_tokens)
    longest = turn.mean_tokens + spread
    for number in range(SLICES):
        position = (number + 0.5) / SLICES * longest
        unfinished_share = min(1.0, (longest - position) / (2 * spread)) if spread else 1.0
        unfinished = max(1.0, outputs * unfinished_share)
        own_tokens = turn.own_prompt_tokens + position
        # A prefix is cached once, but attention reads it for each sequence.
        cached_tokens = own_tokens + turn.prefix_tokens * turn.prefixes / turn.outputs
        batch = min(unfinished, config.rollout.max_requests, max(1.0, cache_tokens / cached_tokens))
        waves = unfinished / batch  # Those that find no room wait for the others.
        step = decoding_seconds(config, architecture, speeds, batch, turn.prefix_tokens + own_tokens)
        seconds += waves * step * longest / SLICES
    return seconds


def decoding_seconds(config: Config, architecture: Architecture, speeds: Speeds, batch: float, context: float) -> float:
    """Returns the time in which each of `batch` sequences of `context` tokens gets one more."""
    server = server_memory(config, architecture)
    weights_read = float(server.weights)
    if architecture.experts:  # Only the experts that some token of the batch chose are read.
        counts = parameter_counts(architecture)
        unchosen = (1 - architecture.active_experts / architecture.experts) ** batch
        weights_read *= 1 - unchosen * counts.in_experts / counts.total
    bandwidth = DECODING_EFFICIENCY * speeds.memory
    products = max(weights_read / bandwidth, _arithmetic_seconds(config, architecture, speeds, batch))
    attention = batch * context * server.token / bandwidth
    layer_seconds = LAYER_SECONDS + (ALL_REDUCE_SECONDS if config.rollout.tensor > 1 else 0)
    exchange = _all_reduce_seconds(config, architecture, speeds, batch)
    return products + attention + exchange + architecture.layers * layer_seconds + batch * SEQUENCE_SECONDS


def _arithmetic_seconds(config: Config, architecture: Architecture, speeds: Speeds, tokens: float) -> float:
    flops = 2 * parameter_counts(architecture).active * tokens / config.rollout.tensor
    return flops / speeds.products_in(config.model.dtype)


def _all_reduce_seconds(config: Config, architecture: Architecture, speeds: Speeds, tokens: float) -> float:
    """Returns the time that the bytes of every layer's two all-reduces take."""
    tensor = config.rollout.tensor
    sent = 2 * tokens * architecture.hidden_size * DTYPE_BYTES[config.model.dtype] * (tensor - 1) / tensor
    return 2 * architecture.layers * sent / speeds.link
