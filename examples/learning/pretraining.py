"""Pre-trains the examples' tiny models on generated lessons, with one token for each word."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END, UNKNOWN, MASK = "<end>", "<unknown>", "_"
Lesson = tuple[str, str]  # a prompt, and the response to learn


def save_tokenizer(folder: Path, lessons: Iterable[Lesson]) -> dict[str, int]:
    """Returns each word's id."""
    words = {word for lesson in lessons for word in " ".join(lesson).split()}
    ids = {word: number for number, word in enumerate([END, UNKNOWN, *sorted(words)])}
    backend = Tokenizer(models.WordLevel(ids, UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token=UNKNOWN).save_pretrained(folder)
    return ids


def pretrain(
    folder: Path,
    ids: dict[str, int],
    architecture: dict[str, Any],
    next_batch: Callable[[], list[Lesson]],
    updates: int,
    rate: float,
) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The order of sums, and so the model, would otherwise depend on the number of cores.
    config = AutoConfig.for_model(**architecture, vocab_size=len(ids), eos_token_id=ids[END], bos_token_id=None)
    model = AutoModelForCausalLM.from_config(config)
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    for update in range(updates):
        inputs, labels = _padded(next_batch(), ids)
        losses = torch.nn.functional.cross_entropy(model(inputs).logits[:, :-1].mT, labels[:, 1:], reduction="none")
        (losses.sum(1) / (labels >= 0).sum(1)).mean().backward()
        adam.param_groups[0]["lr"] = rate * min(1, (update + 1) / 20, 3 * (1 - update / updates))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
    model.save_pretrained(folder)


def _padded(lessons: list[Lesson], ids: dict[str, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the inputs, and labels for only the responses and their ends."""
    rows = [[ids[word] for word in f"{prompt} {response} {END}".split()] for prompt, response in lessons]
    inputs = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
    labels = torch.full_like(inputs, -100)
    for number, (row, (prompt, _)) in enumerate(zip(rows, lessons, strict=True)):
        response = slice(len(prompt.split()), len(row))
        inputs[number, : len(row)] = torch.tensor(row)
        labels[number, response] = inputs[number, response]
    return inputs, labels
