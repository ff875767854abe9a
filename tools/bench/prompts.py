"""The prompt tokens that a real server computes in a step, over the distinct ones."""

import asyncio
import json
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from megatron_alive import Config, load_config
from megatron_alive.base.stop import Stop
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.sources import Progress
from megatron_alive.models.locate import locate_model
from tools.bench.figures import REPEATS, Figure, ratios, spread
from tools.bench.live import Recorded, distinct_tokens
from tools.bench.ours import configured, started
from tools.bench.work import SMOL, prose, random_model

# Counts do not depend on a model's size, but a delta net's blocks are long where its state is large beside its keys.
WIDTHS = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 49152}
DELTA_NETS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def measure(scratch: Path) -> Iterator[Figure]:
    yield figure("`equations`", load_config("equations", f"run.dir={scratch / 'equations'}"))
    dense = random_model(scratch / "dense", "qwen3", num_hidden_layers=1, intermediate_size=64, **WIDTHS)
    yield figure("the paper's shape", papers_shape(dense, scratch))
    hybrid = random_model(
        scratch / "hybrid", "qwen3_5_moe_text", num_hidden_layers=2, **WIDTHS, **DELTA_NETS, **EXPERTS
    )
    yield figure("that on a small Qwen3.5", papers_shape(hybrid, scratch))


def papers_shape(model: Path, scratch: Path) -> Config:
    """One document a step, with 8 tasks of 16 reviewed solutions, under the default prompts.

    The spans are random, since a random model names none. Solutions are short, which leaves less that is distinct.
    """
    AutoTokenizer.from_pretrained(locate_model(SMOL)).save_pretrained(model)
    corpus = scratch / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": prose(seed, 45)}) + "\n" for seed in range(1 + REPEATS)))
    return configured(
        "random-masking", f"model.path={model}", f"data.path={corpus}", "data.max_tokens=1024", f"run.dir={scratch}",
        "selfplay.documents_per_step=1", "prompts.solver.max_tokens=32", "prompts.reviewer.max_tokens=4",
        "rollout.cpu_cache_gb=1",
    )  # fmt: skip


def figure(name: str, config: Config) -> Figure:
    """The first step is left out, since in it the server learns where this run's prompts part."""
    inputs, sent, computed, distinct = preflight(config), [], [], []
    with started(inputs.config, inputs.policy) as policies:
        source = Recorded(inputs, Stop())
        for step in range(1 + REPEATS):
            asyncio.run(policies.publish(0))  # This empties the cache.
            source.play_alone(policies, Progress(step, step * config.selfplay.documents_per_step))
            if step:
                prompts = [request.prompt_ids for request, _ in source.exchanges]
                sent.append(sum(map(len, prompts)))
                computed.append(sent[-1] - sum(completion.cached_tokens for _, completion in source.exchanges))
                distinct.append(distinct_tokens(prompts))
    counts = {"sent": sent, "computed": computed, "distinct": distinct}
    details = "; ".join(f"{spread(values, '{:,.0f}')} {what}" for what, values in counts.items())
    title = f"Prompt tokens computed over distinct ones: {name}"
    return Figure(title, ratios(computed, distinct), "{:.2f}", at_most=1.3, details=details)
