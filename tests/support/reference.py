"""The method's update in plain transformers, one sequence at a time. It shares no code with the product."""

import base64
import copy
import io
import json
import random

import numpy as np
import torch

from tests.support.models import VOCABULARY, load_adapter, load_model, response_logprobs


def make_samples(seed, documents, tasks=2, solutions=3, longer_by=0):
    """One step with the sharing of a real one, sequences of unequal length, and some advantages of 0.

    The instructions that all share, and each task's query, are `longer_by` so many tokens.
    """
    rng = random.Random(seed)

    def ids(shortest, longest):
        return [rng.randrange(VOCABULARY) for _ in range(rng.randint(shortest, longest))]

    def policy(document, term, prompt):
        response = ids(1, 9)
        return {
            "document": document,
            "term": term,
            "prompt_ids": prompt,
            "response_ids": response,
            "advantage": 0.0 if rng.random() < 0.25 else rng.gauss(0, 1),
            "sampler_logprobs": [rng.uniform(-7, -5) for _ in response],
        }

    samples, instructions = [], ids(4 + longer_by, 4 + longer_by)
    for document in range(documents):
        text = instructions + ids(5, 15)
        for _ in range(tasks):
            samples.append(policy(document, "constructor", text))
            query = instructions + ids(5 + longer_by, 15 + longer_by)
            for _ in range(solutions):
                samples.append(solution := policy(document, "solver", [*query, 7]))
                if rng.random() < 0.7:
                    fcp = {"term": "fcp", "prompt_ids": query + ids(2, 5), "response_ids": solution["response_ids"]}
                    samples.append({"document": document, **fcp})
    return samples


def as_sdpo(samples):
    """Makes most of the solutions samples of SDPO, each with a hint of its own after its prompt."""
    rng, changed = random.Random(0), []
    for sample in samples:
        if sample["term"] == "solver" and rng.random() < 0.8:
            hint = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 12))]
            sample = sample | {"term": "sdpo", "hinted_prompt_ids": sample["prompt_ids"] + hint}
            del sample["advantage"]
        changed.append(sample)
    return changed


def with_retries_and_reviews(samples):
    """Makes some of the solutions second attempts, and gives others a review that has an advantage."""
    rng, changed = random.Random(0), []
    for sample in samples:
        term = rng.choice(["solver", "retry", "reviewer"]) if sample["term"] == "solver" else sample["term"]
        changed.append(sample | {"term": term} | ({"weight": 0.7} if term in ("retry", "reviewer") else {}))
    return changed


def write_steps(folder, steps):
    (folder / "samples").mkdir(parents=True)
    for number, samples in enumerate(steps, start=1):
        lines = "".join(json.dumps(sample) + "\n" for sample in samples)
        (folder / "samples" / f"step_{number:06}.jsonl").write_text(lines)
    return folder


def _prefixes(sample):
    tokens = sample["prompt_ids"] + sample["response_ids"]
    return [tuple(tokens[:end]) for end in range(1, len(tokens))]


def with_random_routes(samples, layers, experts, chosen):
    """Gives the policy's samples routes that no router would choose, and that agree where their tokens do."""

    def routes(sample):
        draws = [random.Random(str(prefix)) for prefix in _prefixes(sample)]
        array = [[rng.sample(range(experts), chosen) for _ in range(layers)] for rng in draws]
        np.save(file := io.BytesIO(), np.array(array, np.uint8))
        return base64.b64encode(file.getvalue()).decode()

    return [sample | {"routes": routes(sample)} if "advantage" in sample else sample for sample in samples]


class _Routes:
    """Makes each router of a Qwen3-MoE repeat the experts that it first chose for a sample."""

    def __init__(self, model):
        self.chosen, self.sample = {}, None
        self.given = {}  # for a sample, the routes that it must take, by position
        self.routers = [layer.mlp.gate for layer in model.model.layers]
        for router in self.routers:
            router.register_forward_hook(self.repeat)

    def follow(self, samples):
        """Each sample takes the route of any of these that has the same tokens up to there."""
        by_prefix = {}
        for sample in samples:
            if "routes" in sample:
                routes = np.load(io.BytesIO(base64.b64decode(sample["routes"])))
                by_prefix.update(zip(_prefixes(sample), routes, strict=True))
        for sample in samples:
            self.given[id(sample)] = {len(p) - 1: by_prefix[p] for p in _prefixes(sample) if p in by_prefix}

    def repeat(self, router, _inputs, outputs):
        logits, _, experts = outputs
        for position, route in self.given.get(self.sample, {}).items():
            experts[position] = torch.tensor(route[self.routers.index(router)].tolist())
        experts = self.chosen.setdefault((self.sample, router), experts)
        return logits, logits.gather(1, experts).softmax(-1), experts


def train(
    folder,
    steps,
    algorithm,
    low,
    high,
    updates,
    lr,
    epsilon,
    kl=(0, 0),
    importance=False,
    temperature=1.0,
    frozen=None,
    replay_routing=False,
    dtype=torch.float32,
    adapter=None,
    token_band=(0, torch.inf),
    sequence_band=(0, torch.inf),
    kl_cap=torch.inf,
    slow_rate=0.01,
    averaging="auto",
    entropy_bonus=0.0,
    coefficients=None,
):
    """Returns the trained model, and each step's mean gradient norm, clipped share, and KL and entropy by term.

    `algorithm` may be a function of one sequence's log-probabilities, old ones and advantage, which gives its losses.
    With the folder of an `adapter`, PEFT trains that instead of the model.
    """
    model = load_model(folder, dtype)
    start = copy.deepcopy(model)
    slow = copy.deepcopy(model)
    routes = _Routes(model) if replay_routing else None
    if adapter:
        model = load_adapter(model, adapter)
    trained = [p for name, p in model.named_parameters() if p.requires_grad and not (frozen and name.endswith(frozen))]
    for parameter in set(model.parameters()) - set(trained):
        parameter.requires_grad = False
    undecayed = {p for name, p in model.named_parameters() if p.dim() == 1 or name.endswith("bias")}
    groups = [
        {"params": [p for p in trained if p not in undecayed], "weight_decay": 0.01},
        {"params": [p for p in trained if p in undecayed], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.999), eps=epsilon)

    def logprobs(policy, sample):
        if routes:
            routes.sample = id(sample)
        tempered = temperature if "advantage" in sample or sample["term"] == "sdpo" else 1.0
        return response_logprobs(policy, sample["prompt_ids"], sample["response_ids"], tempered)

    history = []
    for samples in steps:
        share = (1 + max(sample["document"] for sample in samples)) // updates
        if routes:
            routes.chosen.clear()
            for update in range(updates):
                routes.follow([sample for sample in samples if sample["document"] // share == update])
        with torch.no_grad():
            olds = [logprobs(model, sample) for sample in samples]
        norms, clipped, clippable = [], 0, 0
        divergences = {}
        for update in range(updates):
            own = [(s, old) for s, old in zip(samples, olds, strict=True) if s["document"] // share == update]
            for parameter in trained:
                parameter.grad = torch.zeros_like(parameter)
            for sample, old in own:
                term, new = sample["term"], logprobs(model, sample)
                if term in ("fcp", "distill"):
                    loss = -new.mean() * (0.5 if term == "fcp" else 1.0)
                elif term == "sdpo":
                    with torch.no_grad():
                        hinted = logprobs(slow, sample | {"prompt_ids": sample["hinted_prompt_ids"]})
                        factors = (new - hinted) * (new - old).exp().clamp(max=2)
                        divergences.setdefault("kl/sdpo", []).extend((new - hinted).tolist())
                    loss = (factors * new).mean()
                else:
                    advantage = sample["advantage"]
                    weighs = importance or term == "retry"
                    weights = (old - torch.tensor(sample["sampler_logprobs"])).exp().clamp(max=2) if weighs else 1
                    ratio = (new - old).exp() if algorithm == "grpo" else (new - old).mean().exp().expand(len(new))
                    if (weighs or token_band[0]) and algorithm == "gspo":  # GSPO-token, whose tokens can be weighted
                        ratio = ratio.detach() * (new - new.detach()).exp()
                    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
                    was_clipped = gain != ratio * advantage
                    if algorithm == "cispo":
                        ratio = (new - old).exp().detach()
                        was_clipped = ((ratio < 1 - low) | (ratio > 1 + high)) & (advantage != 0)
                        gain = ratio.clamp(1 - low, 1 + high) * advantage * new
                    if callable(algorithm):
                        gain = -algorithm(new, old, advantage)
                    with torch.no_grad():
                        reference = logprobs(start, sample) if any(kl) else new
                    k3 = ((reference - new).exp() - (reference - new) - 1).clamp(max=kl_cap)
                    gap = old - torch.tensor(sample.get("sampler_logprobs", old.tolist()))
                    kept = (token_band[0] <= gap.exp()) & (gap.exp() <= token_band[1])
                    kept &= bool(sequence_band[0] <= gap.mean().exp() <= sequence_band[1])
                    kept |= term == "retry"
                    penalty = {"constructor": kl[0], "solver": kl[1]}.get(term, 0)
                    loss = (kept * weights * (penalty * k3 - gain)).mean()
                    if entropy_bonus:
                        ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"][:-1]])
                        logits = model(ids).logits[0, -len(new) :] / temperature
                        entropy = torch.distributions.Categorical(logits=logits).entropy()
                        loss = loss - entropy_bonus * (kept * entropy).mean()
                        divergences.setdefault(f"entropy/{term}", []).extend(entropy.tolist())
                    if penalty:
                        divergences.setdefault(f"kl/{term}", []).extend(k3.tolist())
                    clipped += int(was_clipped.sum())
                    clippable += len(new) * (advantage != 0)
                lengths = [len(other["response_ids"]) for other, _ in own if other["term"] == term]
                if averaging == "token" or (averaging == "auto" and term in ("fcp", "distill")):
                    loss = loss * len(new) / sum(lengths)
                else:
                    loss = loss / len(lengths)
                (loss * sample.get("weight", 1) * (coefficients or {}).get(term, 1)).backward()
            norms.append(float(torch.nn.utils.clip_grad_norm_(trained, 1.0)))
            adam.step()
        if not adapter:
            for average, present in zip(slow.parameters(), model.parameters(), strict=True):
                average.data = (1 - slow_rate) * average.data + slow_rate * present.data
        history.append({"grad_norm": sum(norms) / updates, "clipped": clipped / max(clippable, 1)})
        history[-1]["kl"] = {key: sum(values) / len(values) for key, values in divergences.items()}
    return model, history
