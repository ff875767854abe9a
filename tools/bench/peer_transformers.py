"""The same update in transformers, as fast as it goes: SDPA without a mask, few logits, and fused AdamW."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from megatron_alive.base.cpu_products import use_faster_products
from megatron_alive.objective.samples import Sample
from tools.bench.machine import DEVICE, DTYPE, wait


@dataclass(frozen=True)
class Method:
    batch_tokens: int  # A batch has at least one sequence.
    experts: str | None = None

    def __str__(self) -> str:
        batches = "one sequence at a time" if self.batch_tokens == 1 else f"in batches of {self.batch_tokens:,} tokens"
        return f"with `{self.experts}` {batches}" if self.experts else batches


@dataclass(frozen=True)
class Trained:
    prompt: list[int]
    response: list[int]
    weight: float  # of each response token's negative log-probability

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


class Peer:
    def __init__(self, folder: Path, adapter: Path | None) -> None:
        """With the folder of an adapter, PEFT trains that."""
        use_faster_products()
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, attn_implementation="sdpa").to(DEVICE)
        if adapter:
            from peft import PeftModel

            # It changes the model's own modules.
            self.adapted = PeftModel.from_pretrained(self.model, adapter, is_trainable=True)
        self._trained = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        self._adam = torch.optim.AdamW(self._trained, lr=0, fused=True)
        self._logits_divisor = getattr(self.model.config, "logits_scaling", 1)

    def update(self, samples: Sequence[Sample], method: Method) -> float:
        """Returns the gradient's norm. In a step's only update the ratio is 1, so the surrogate is this simple."""
        counts, trained = Counter(sample.term for sample in samples), []
        for s in samples:
            weight = (0.5 if s.advantage is None else s.advantage) / counts[s.term] / len(s.response_ids)
            trained.append(Trained(s.prompt_ids.tolist(), s.response_ids.tolist(), weight))
        return self.update_on(trained, method)

    def update_on(self, trained: Sequence[Trained], method: Method) -> float:
        if method.experts:
            self.model.set_experts_implementation(method.experts)
        ordered = sorted(trained, key=len)  # so that a batch has little padding
        size = max(1, method.batch_tokens // len(ordered[-1]))
        for first in range(0, len(ordered), size):
            batch = ordered[first : first + size]
            ids = [torch.tensor(item.prompt + item.response) for item in batch]
            # Padded on the right, where no real token can see it.
            padded = pad_sequence(ids, batch_first=True).to(DEVICE)
            weights = torch.zeros(padded.shape)
            for row, item in zip(weights, batch, strict=True):
                row[len(item.prompt) : len(item)] = item.weight
            weights = weights[:, 1:].to(DEVICE)
            hidden = self.model.model(padded[:, :-1], use_cache=False).last_hidden_state[weights != 0]
            logits = self.model.lm_head(hidden / self._logits_divisor)
            losses = cross_entropy(logits.float(), padded[:, 1:][weights != 0], reduction="none")
            del logits
            (losses @ weights[weights != 0]).backward()
        return self.take_optimizer_step()

    def take_optimizer_step(self) -> float:
        norm = float(torch.nn.utils.clip_grad_norm_(self._trained, 1.0, foreach=True))
        self._adam.step()
        self._adam.zero_grad()
        wait()
        return norm
