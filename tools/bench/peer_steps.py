"""ALIVE's step as one would write it without this project, doing the work that one of our runs recorded.

A peer is given the prompts as ids, and samples as many tokens after each as we did. It then trains on our samples. So
it is spared the tokenising, the parsing and the records.
"""

import json
import os
import pickle
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from tools.bench.machine import DEVICE, ON_GPU, PRECISION, choose_products, wait
from tools.bench.peer_transformers import Method, Peer, Trained

Tokens = list[int]
Exchange = tuple[Tokens, Tokens]  # a prompt and its response
# PEFT merges the experts' adapters for every batch, so it gets batches as large as the memory allows.
PEFT_METHOD = Method(16384 if ON_GPU else 2400, "grouped_mm")


@dataclass(frozen=True)
class Step:
    roles: Sequence[Sequence[Exchange]]  # Each role waits for the one before it.
    trained: Sequence[Trained]


class Tree:
    """Sequences in one row, which holds what they share once. transformers takes it as positions and a mask."""

    def __init__(self, sequences: Iterable[Tokens]) -> None:
        places: dict[tuple[int, int], int] = {}  # by a token's parent's place, and the token
        self.paths: list[list[int]] = []
        for sequence in sequences:
            path = [-1]
            for token in sequence:
                path.append(places.setdefault((path[-1], token), len(places)))
            self.paths.append(path[1:])
        self.tokens = torch.tensor([token for _, token in places], device=DEVICE)
        self.mask = torch.eye(len(places), dtype=torch.bool)
        for (parent, _), place in places.items():
            if parent >= 0:
                self.mask[place] |= self.mask[parent]
        self.mask = self.mask.to(DEVICE)


class SharingPrefixes(Peer):
    """transformers alone. Both in generating and in training, it computes each distinct prefix once."""

    def _hidden(self, tokens: Tensor, mask: Tensor, cache: DynamicCache | None = None) -> Tensor:
        inputs = {"attention_mask": mask[None, None], "position_ids": mask.sum(dim=1)[None] - 1}
        output = self.model.model(tokens[None], **inputs, cache=cache, use_cache=cache is not None)
        return output.last_hidden_state[0]

    @torch.inference_mode()
    def generate(self, exchanges: Sequence[Exchange]) -> None:
        tree, cache = Tree(prompt for prompt, _ in exchanges), DynamicCache()
        ends = [path[-1] for path in tree.paths]
        hidden, mask = self._hidden(tree.tokens, tree.mask, cache)[ends], tree.mask[ends]
        responses = [response for _, response in exchanges]
        while True:
            # It pays for sampling, and goes on with our token. A cumulative sum is faster than torch.multinomial.
            cumulative = self.model.lm_head(hidden).float().softmax(dim=1).cumsum(dim=1)
            torch.searchsorted(cumulative, torch.rand(len(hidden), 1, device=DEVICE)).tolist()
            if not (going_on := [row for row, response in enumerate(responses) if len(response) > 1]):
                return
            tokens = torch.tensor([responses[row][0] for row in going_on], device=DEVICE)
            responses = [responses[row][1:] for row in going_on]
            mask = torch.cat([mask[going_on], torch.eye(len(tokens), dtype=torch.bool, device=DEVICE)], dim=1)
            hidden = self._hidden(tokens, mask, cache)

    def learn(self, trained: Sequence[Trained]) -> float:
        tree = Tree([*item.prompt, *item.response[:-1]] for item in trained)
        sources = [
            place for item, path in zip(trained, tree.paths, strict=True) for place in path[len(item.prompt) - 1 :]
        ]
        labels = torch.tensor([token for item in trained for token in item.response], device=DEVICE)
        weights = torch.tensor([item.weight for item in trained for _ in item.response], device=DEVICE)
        logits = self.model.lm_head(self._hidden(tree.tokens, tree.mask)[sources])
        (cross_entropy(logits.float(), labels, reduction="none") @ weights).backward()
        return self.take_optimizer_step()


class WithVllm(Peer):
    """vLLM in the trainer's process, with its prefix cache. As in TRL, a sync merges the adapter and loads all."""

    def __init__(self, folder: Path, adapter: Path | None) -> None:
        from vllm import LLM

        os.environ["VLLM_RELOAD_MODE"] = "direct"  # in place, as on our servers
        device = {"gpu_memory_utilization": 0.3} if ON_GPU else {"enforce_eager": True, "block_size": 32}
        self._llm = LLM(str(folder), dtype=PRECISION, max_model_len=1024, distributed_executor_backend="uni", **device)
        super().__init__(folder, adapter)
        # Our recipe recomputes too. Without it, PEFT keeps a third copy of the weights for the backward pass.
        self.model.gradient_checkpointing_enable()

    def generate(self, exchanges: Sequence[Exchange]) -> None:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt, _ in exchanges]
        options = [SamplingParams(max_tokens=len(response), ignore_eos=True) for _, response in exchanges]
        self._llm.generate(prompts, options, use_tqdm=False)

    def learn(self, trained: Sequence[Trained]) -> float:
        norm = self.update_on(trained, PEFT_METHOD)
        self.adapted.merge_adapter()
        self._llm.apply_model(self._load_into)
        self.adapted.unmerge_adapter()
        self._llm.reset_prefix_cache()
        return norm

    def _load_into(self, served: Any) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        weights = self.model.named_parameters()
        start_reload(served)
        served.load_weights((name.replace(".base_layer", ""), w.data) for name, w in weights if "lora_" not in name)
        finish_reload(served, self._llm.model_config, torch.device(DEVICE))


def main(work: str, result: str, products: str) -> None:
    """A model with an adapter gets vLLM and PEFT."""
    choose_products(products)
    model, adapter, steps = pickle.loads(Path(work).read_bytes())
    peer, rows = (WithVllm if adapter else SharingPrefixes)(model, adapter), []
    for step in steps:
        start = time.perf_counter()
        for exchanges in step.roles:
            peer.generate(exchanges)
        generating = time.perf_counter() - start
        norm = peer.learn(step.trained)
        wait()
        rows.append({"step": time.perf_counter() - start, "generating": generating, "grad_norm": norm})
    Path(result).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
