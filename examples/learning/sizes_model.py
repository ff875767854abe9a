"""Pre-trains a tiny Qwen3 on the formats of the three roles, and on comparing an answer with a target.

In its lessons the second list of sizes.py is in a random order, so it starts at chance.
"""

import random
import sys
from pathlib import Path

from pretraining import MASK, Lesson, pretrain, save_tokenizer
from sizes import ANIMALS, STEPS, critique, document, last_steps, review

ARCHITECTURE = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "initializer_range": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10},  # Texts are short, and every position matters.
}
UPDATES, BATCH, RATE = 3000, 32, 2e-3
# How often the constructor is shown hiding the last step, the last two, and so on.
HIDDEN_STEPS_WEIGHTS = 0, 0, 1, 3, 16


def solver_lesson(rng: random.Random, text: str) -> Lesson:
    """Some spans are random, for the baseline that hides such. Half of the prompts are FCP's, with any critique."""
    words = text.split()
    span = last_steps(text, rng.choices(range(1, STEPS + 1), (1, 1, 2, 3, 5))[0])
    if rng.random() < 0.25:
        start = rng.randrange(len(words))
        span = " ".join(words[start : start + rng.randint(1, len(words) // 3)])
    query = f" {text} ".replace(f" {span} ", f" {MASK} ")
    feedback = rng.choice(["", critique(rng.randrange(STEPS), is_sound=rng.random() < 0.2)])
    return f"{query} {feedback} Solve", span


def reviewer_lesson(rng: random.Random, text: str) -> Lesson:
    target = last_steps(text, rng.choices(range(1, STEPS + 1), (1, 1, 2, 3, 8))[0]).split()
    kept = rng.randrange(len(target))
    answer = target[:kept] + rng.sample(target[kept:], len(target) - kept)
    if rng.random() < 0.3:
        answer[rng.randrange(len(answer))] = rng.choice(ANIMALS)
    if rng.random() < 0.1:
        answer = [*answer, rng.choice(ANIMALS)][: rng.randint(0, STEPS + 1)]
    return f"Review {' '.join(target)} against {' '.join(answer)} Verdict", review(" ".join(answer), " ".join(target))


def lesson(rng: random.Random) -> Lesson:
    """A prompt of sizes.yaml, and a response in its format."""
    animals = rng.sample(ANIMALS, STEPS)
    text = document(animals, rng.sample(animals, STEPS))
    role = rng.choices(["constructor", "solver", "reviewer"], (1, 2, 3))[0]
    if role == "constructor":
        return f"{text} Hide", last_steps(text, rng.choices(range(1, STEPS + 1), HIDDEN_STEPS_WEIGHTS)[0])
    return solver_lesson(rng, text) if role == "solver" else reviewer_lesson(rng, text)


def main(folder: Path) -> None:
    rng = random.Random(0)
    ids = save_tokenizer(folder, (lesson(rng) for _ in range(2000)))
    pretrain(folder, ids, ARCHITECTURE, lambda: [lesson(rng) for _ in range(BATCH)], UPDATES, RATE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
