"""Pre-trains a tiny Qwen3 on the formats of the three roles, and on comparing an answer with a target.

In its lessons the second list of sizes.py is in a random order, so it starts at chance.
"""

import random
import sys
from pathlib import Path

import torch
from sizes import ANIMALS, STEPS, critique, document, last_steps, review
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END, UNKNOWN, MASK = "<end>", "<unknown>", "_"
UPDATES, BATCH, RATE = 3000, 32, 2e-3
# How often the constructor is shown hiding the last step, the last two, and so on.
HIDDEN_STEPS_WEIGHTS = 0, 0, 1, 3, 16


def solver_lesson(rng: random.Random, text: str) -> tuple[str, str]:
    """Some spans are random, for the baseline that hides such. Half of the prompts are FCP's, with any critique."""
    words = text.split()
    span = last_steps(text, rng.choices(range(1, STEPS + 1), (1, 1, 2, 3, 5))[0])
    if rng.random() < 0.25:
        start = rng.randrange(len(words))
        span = " ".join(words[start : start + rng.randint(1, len(words) // 3)])
    query = f" {text} ".replace(f" {span} ", f" {MASK} ")
    feedback = rng.choice(["", critique(rng.randrange(STEPS), is_sound=rng.random() < 0.2)])
    return f"{query} {feedback} Solve", span


def reviewer_lesson(rng: random.Random, text: str) -> tuple[str, str]:
    target = last_steps(text, rng.choices(range(1, STEPS + 1), (1, 1, 2, 3, 8))[0]).split()
    kept = rng.randrange(len(target))
    answer = target[:kept] + rng.sample(target[kept:], len(target) - kept)
    if rng.random() < 0.3:
        answer[rng.randrange(len(answer))] = rng.choice(ANIMALS)
    if rng.random() < 0.1:
        answer = [*answer, rng.choice(ANIMALS)][: rng.randint(0, STEPS + 1)]
    return f"Review {' '.join(target)} against {' '.join(answer)} Verdict", review(" ".join(answer), " ".join(target))


def lesson(rng: random.Random) -> tuple[str, str]:
    """A prompt of sizes.yaml, and a response in its format."""
    animals = rng.sample(ANIMALS, STEPS)
    text = document(animals, rng.sample(animals, STEPS))
    role = rng.choices(["constructor", "solver", "reviewer"], (1, 2, 3))[0]
    if role == "constructor":
        return f"{text} Hide", last_steps(text, rng.choices(range(1, STEPS + 1), HIDDEN_STEPS_WEIGHTS)[0])
    return solver_lesson(rng, text) if role == "solver" else reviewer_lesson(rng, text)


def main(folder: Path) -> None:
    rng = random.Random(0)
    words = {word for _ in range(2000) for word in " ".join(lesson(rng)).split()}
    ids = {word: number for number, word in enumerate([END, UNKNOWN, *sorted(words)])}
    backend = Tokenizer(models.WordLevel(ids, UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token=UNKNOWN).save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "head_dim": 32,
        "initializer_range": 0.05,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 10}  # Texts are short, and every position matters.
    config = AutoConfig.for_model(
        "qwen3", vocab_size=len(ids), eos_token_id=0, bos_token_id=None, rope_parameters=rope, **sizes, **heads
    )
    model = AutoModelForCausalLM.from_config(config)
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    for update in range(UPDATES):
        lessons = [[[ids[word] for word in part.split()] for part in lesson(rng)] for _ in range(BATCH)]
        inputs = torch.zeros(BATCH, 1 + max(len(prompt + response) for prompt, response in lessons), dtype=torch.long)
        labels = torch.full_like(inputs, -100)
        for row, (prompt, response) in enumerate(lessons):
            end = len(prompt) + len(response) + 1
            inputs[row, :end] = torch.tensor([*prompt, *response, ids[END]])
            labels[row, len(prompt) : end] = inputs[row, len(prompt) : end]
        losses = torch.nn.functional.cross_entropy(model(inputs).logits[:, :-1].mT, labels[:, 1:], reduction="none")
        (losses.sum(1) / (labels >= 0).sum(1)).mean().backward()
        adam.param_groups[0]["lr"] = RATE * min(1, (update + 1) / 20, 3 * (1 - update / UPDATES))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
