"""An update beside transformers': with short and long reasoning, and of an MoE."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import locate_model
from megatron_alive.objective.samples import Sample
from tools.bench import ours
from tools.bench.figures import REPEATS, Figure, ratios, spread, timed
from tools.bench.machine import ON_GPU, peak_flops
from tools.bench.peer_transformers import Peer
from tools.bench.work import SMOL, random_model, small_model, task_samples, update_flops

# In a micro-batch. On a CPU ours holds a whole task, and small batches keep the peer in the cache.
ROW_TOKENS, PEER_TOKENS = (16384, 16384) if ON_GPU else (65536, 2048)
# A rate of 0 costs the same, and keeps both sides at the same weights, so that their gradients can be compared.
SETTINGS = f"actor.row_tokens={ROW_TOKENS}", "optimizer.lr=0", f"actor.recompute={'auto' if ON_GPU else 'false'}"
# So many fit in 80 GB. A larger GPU gets no more, so that its figures are of the same work.
WIDE_LAYERS = 4


@dataclass(frozen=True)
class Work:
    name: str
    model: Path
    samples: Sequence[Sample]
    speedup: float = 0  # the target, as a factor
    token_share: float = 0  # or as a share of the ratio of the two sides' tokens


def alive(_: Path) -> Work:
    model = locate_model(SMOL)
    return Work("An ALIVE update", model, task_samples(model, 1, 512, 16, 60, 40), speedup=4)


def long(scratch: Path) -> Work:
    model = small_model(scratch)
    return Work("The same with long reasoning", model, task_samples(model, 1, 1024, 16, 1024, 256), token_share=0.8)


def moe(scratch: Path) -> Work:
    model = _moe(scratch, narrowed=1 if ON_GPU else 4, layers=2)
    return Work("An MoE update, nothing shared", model, task_samples(model, 32, 128, 1, 128, 0), speedup=1)


def widths(scratch: Path) -> Work:
    """A layer of Qwen3-30B-A3B has 623 million weights, and so have its two vocabularies; each takes 18 bytes."""
    if not ON_GPU:
        model = _moe(scratch, narrowed=4, layers=1)
        samples = task_samples(model, 1, 1024, 4, 256, 64)
        return Work(
            "1 layer at a quarter of the widths of Qwen3-30B-A3B, for want of a GPU", model, samples, token_share=0.8
        )
    usable = torch.cuda.get_device_properties(0).total_memory * 0.75
    layers = min(WIDE_LAYERS, max(1, int(usable / 18 / 623e6) - 1))
    model = _moe(scratch, narrowed=1, layers=layers)
    samples = task_samples(model, 2, 1024, 16, 1024, 256)
    return Work(f"{layers} layers at the widths of Qwen3-30B-A3B", model, samples, token_share=0.8)


def _moe(folder: Path, narrowed: int, layers: int) -> Path:
    widths = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes = {name: size // narrowed for name, size in widths.items()} | {"vocab_size": 151936 // narrowed**3}
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return random_model(folder, "qwen3_moe", num_hidden_layers=layers, head_dim=128, **sizes, **routing)


def compare(work: Work) -> Iterator[Figure]:
    """One side after the other, so that each has all the memory."""
    model, samples, results = read_architecture(work.model), work.samples, []
    with ours.trainer(work.model, *SETTINGS) as actor:
        actor.train(samples if ON_GPU else samples[:2], 1)
        own = [timed(lambda: results.append(actor.train(samples, 1))) for _ in range(REPEATS)]
    peer, norms = Peer(work.model, ROW_TOKENS if model.experts else PEER_TOKENS), []
    kernel = _choose_experts(peer, samples) if model.experts else ""
    peer.update(samples if ON_GPU else samples[:2])
    theirs = [timed(lambda: norms.append(peer.update(samples))) for _ in range(REPEATS)]

    norm, tokens, unshared = (results[0][key] or 0 for key in ("grad_norm", "tokens/trained", "tokens/unshared"))
    if not math.isclose(norm, norms[0], rel_tol=0.05 if ON_GPU else 1e-3):
        raise SystemExit(f"{work.name}: the two sides did different work, with gradient norms {norm} and {norms[0]}.")
    use = [update_flops(model, samples, s) / median(t) / peak_flops() for s, t in ((True, own), (False, theirs))]
    details = (
        f"ours {spread(own)}, {tokens / median(own):,.0f} tokens/s, {use[0]:.0%} of peak; transformers{kernel} "
        f"{spread(theirs)}, {use[1]:.0%} of peak; {tokens:,} tokens against {unshared:,}, {unshared / tokens:.2f}×"
    )
    target = work.speedup or work.token_share * unshared / tokens
    yield Figure(work.name, ratios(theirs, own), "{:.2f}×", at_least=target, details=details)


def _choose_experts(peer: Peer, samples: Sequence[Sample]) -> str:
    """`batched_mm` copies an expert's weights for each token, which fits only in decoding."""
    seconds = {}
    for kernel in ("eager", "grouped_mm"):
        peer.model.set_experts_implementation(kernel)
        peer.update(samples[:1])
        seconds[kernel] = timed(lambda: peer.update(samples))
    peer.model.set_experts_implementation(fastest := min(seconds, key=seconds.__getitem__))
    return f" with `{fastest}`"
