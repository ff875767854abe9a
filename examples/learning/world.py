"""Writes a corpus of facts.py's documents, and pre-trains a tiny Qwen3-MoE on others like them.

Pre-training shows the three roles' formats, but no solved task: a solver names its clue, and then answers with a random
word of the right kind. So the model starts at chance, and whatever it gains comes from the loop.
"""

import json
import random
import sys
from pathlib import Path

from facts import KINDS, document, facts
from pretraining import MASK, Lesson, pretrain, save_tokenizer

ARCHITECTURE = {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "initializer_range": 0.08,
}
BATCH, RATE = 64, 3e-3


def write_corpus(path: Path, documents: int) -> list[str]:
    rng, texts = random.Random(0), dict[str, None]()
    while len(texts) < documents:
        texts[document(rng)] = None
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return list(texts)


def lesson(rng: random.Random, text: str) -> Lesson:
    """A prompt of recipe.yaml, and a response in its format."""
    first, second = facts(text)
    target = rng.choice([first, second, rng.choice([word for word in text.split() if word in KINDS])])
    clue = {first: f"before {second}", second: f"after {first}"}.get(target, "just guess")
    query, guess = text.replace(target, MASK), rng.choice(KINDS[target])
    compared = rng.choice([target, guess])
    return rng.choice(
        [
            ("", text),
            (f"{text} Hide", target),
            (f"{text} Hide", target),
            (f"{query} Solve", f"{clue} {guess}"),
            (f"{query} {rng.choice(['right', 'wrong'])} Solve", f"{clue} {guess}"),
            (f"Review {compared} {target}", "right 1" if compared == target else "wrong 0"),
        ]
    )


def make_model(folder: Path, corpus: list[str], steps: int) -> None:
    """It reads no document of `corpus`, so those that a run holds out are new to it."""
    rng, barred = random.Random(1), set(corpus)
    texts = [text for _ in range(20000) if (text := document(rng)) not in barred]
    ids = save_tokenizer(folder, (lesson(rng, text) for text in texts[:2000]))
    pretrain(folder, ids, ARCHITECTURE, lambda: [lesson(rng, rng.choice(texts)) for _ in range(BATCH)], steps, RATE)


if __name__ == "__main__":
    make_model(Path(sys.argv[2]), write_corpus(Path(sys.argv[1]), documents=1500), steps=800)
