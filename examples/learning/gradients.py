"""Measures how far each term's gradient points towards the right answers, at the start of either example.

    .venv/bin/python examples/learning/gradients.py facts runs/learning/facts/model
    .venv/bin/python examples/learning/gradients.py sizes runs/learning/sorting/warm-up/hf

It uses plain transformers and a reviewer that is always right, so neither our trainer nor a wrong review is a cause.
"""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import facts
import sizes
import torch
from pretraining import MASK
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCHES, REFERENCE_TASKS = 200, 2000
SCORE_WEIGHT, FCP_WEIGHT = 0.6, 0.5
Sample = tuple[str, list[int], float]  # a prompt, a response, and the weight of its mean log-probability


@dataclass
class World:
    task: Callable[[random.Random], tuple[str, str]]  # a query, and the right solution
    review: Callable[[str, str], str]  # a critique, and then a score
    tasks_per_step: int
    solutions_per_task: int
    max_tokens: int


def facts_task(rng: random.Random) -> tuple[str, str]:
    text = facts.document(rng)
    first, second = facts.facts(text)
    target, clue = rng.choice([(first, f"before {second}"), (second, f"after {first}")])
    return text.replace(target, MASK), f"{clue} {target}"


def facts_review(solution: str, right: str) -> str:
    return "right 1" if solution.split()[-1:] == right.split()[-1:] else "wrong 0"


def sizes_task(rng: random.Random) -> tuple[str, str]:
    given = rng.sample(sizes.ANIMALS, sizes.STEPS)
    return sizes.document(given, [MASK]), " ".join(sorted(given, key=sizes.ANIMALS.index))


WORLDS = {"facts": World(facts_task, facts_review, 26, 4, 3), "sizes": World(sizes_task, sizes.review, 16, 6, 7)}


class Policy:
    def __init__(self, path: str) -> None:
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)

    def sample(self, prompt: str, count: int, max_tokens: int) -> list[list[int]]:
        inputs, end = self.tokenizer(prompt, return_tensors="pt"), self.tokenizer.eos_token_id
        outputs = self.model.generate(
            **inputs, do_sample=True, top_k=0, max_new_tokens=max_tokens, num_return_sequences=count, pad_token_id=end
        )
        responses = outputs[:, inputs.input_ids.shape[1] :].tolist()
        return [response[: response.index(end) + 1] if end in response else response for response in responses]

    def gradient(self, samples: list[Sample]) -> torch.Tensor:
        tokens, weights = [], []
        for prompt, response, weight in samples:
            start = self.tokenizer.encode(prompt)
            tokens.append(torch.tensor(start + response))
            weights.append(torch.tensor([0.0] * len(start) + [weight / len(response)] * len(response)))
        inputs, scale = (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in (tokens, weights))
        losses = torch.nn.functional.cross_entropy(
            self.model(inputs).logits[:, :-1].mT, inputs[:, 1:], reduction="none"
        )
        objective = -(losses * scale[:, 1:]).sum() / len(samples)
        return torch.nn.utils.parameters_to_vector(torch.autograd.grad(objective, list(self.model.parameters())))


def one_batch(policy: Policy, world: World, rng: random.Random) -> dict[str, list[Sample]]:
    """Returns each term's samples, all of the same solutions."""
    terms: dict[str, list[Sample]] = defaultdict(list)
    for _ in range(world.tasks_per_step):
        query, right = world.task(rng)
        prompt = f"{query} Solve"
        responses = policy.sample(prompt, world.solutions_per_task, world.max_tokens)
        texts = policy.tokenizer.batch_decode(responses, skip_special_tokens=True)
        critiques, numbers = zip(*(world.review(text, right).rsplit(" ", 1) for text in texts), strict=True)
        scores = torch.tensor(list(map(float, numbers)))
        matches = (scores == 1).float()
        for term, rewards in ("exact match", matches), ("with soft rewards", matches + SCORE_WEIGHT * scores):
            advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).tolist()
            terms[term] += [(prompt, *pair) for pair in zip(responses, advantages, strict=True)]
        for critique, response in zip(critiques, responses, strict=True):
            terms["FCP"].append((f"{query} {critique} Solve", response, FCP_WEIGHT))
    return terms


def main(name: str, path: str) -> None:
    torch.manual_seed(0)
    policy, world, rng = Policy(path), WORLDS[name], random.Random(0)
    tasks = [world.task(rng) for _ in range(REFERENCE_TASKS)]
    reference = policy.gradient([(f"{query} Solve", policy.tokenizer.encode(right), 1.0) for query, right in tasks])
    norms, useful = defaultdict(list), defaultdict(list)
    for _ in range(BATCHES):
        for term, samples in one_batch(policy, world, rng).items():
            gradient = policy.gradient(samples)
            norms[term].append(gradient.norm())
            useful[term].append(gradient @ reference / reference.norm())
    print("| Term | Norm | Towards the right answers |\n|---|---|---|")
    for term in norms:
        norm, parts = torch.stack(norms[term]).square().mean().sqrt(), torch.stack(useful[term])
        print(f"| {term} | {norm:.2f} | {parts.mean():.3f} ± {1.96 * parts.std() / math.sqrt(BATCHES):.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
