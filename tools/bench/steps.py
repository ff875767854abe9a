"""Whole ALIVE steps of two recipes, beside the same work in the usual libraries."""

import asyncio
import json
import math
import os
import pickle
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

from megatron_alive import Config, load_config
from megatron_alive.base.stop import Stop
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.train import open_loop
from megatron_alive.models.locate import locate_model
from megatron_alive.objective.samples import Ids, split_into_updates
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import read_samples
from megatron_alive.selfplay.episode import Output
from megatron_alive.selfplay.sampler import Place, Sampler
from tools.bench.figures import REPEATS, Figure, ratios, spread
from tools.bench.machine import ON_GPU, PEER_PRODUCTS, PRECISION
from tools.bench.ours import configured, server_environment, started
from tools.bench.peer_steps import Exchange, Step
from tools.bench.peer_transformers import Trained

WORK = "work.pickle"
ROLES = "constructor", "solver", "reviewer"
# The first step only warms up. A rate of 0 costs the same, and lets the two sides' gradients be compared at each step.
SETTINGS = f"run.steps={1 + REPEATS}", "run.record_samples=true", "optimizer.lr=0", "eval.heldout_documents=0"


def equations(scratch: Path) -> Iterator[Figure]:
    config = load_config("equations", *SETTINGS, f"model.dtype={PRECISION}", f"run.dir={scratch / 'run'}")
    record(config, scratch)
    for products, label in PEER_PRODUCTS.items():
        own, theirs, details = compare(config, scratch, products)
        name = f"A step of `equations` over that of transformers with shared prefixes{label}"
        yield Figure(name, ratios(own, theirs), "{:.2f}", at_most=1, details=details)


def granite(scratch: Path) -> Iterator[Figure]:
    """One document a step, with 2 tasks of 4 reviewed solutions. The peer replays no routes, so we do not either."""
    corpus = scratch / "problems.jsonl"
    corpus.write_text("".join(json.dumps({"text": worked_problem(seed)}) + "\n" for seed in range(1 + REPEATS)))
    config = configured(
        "granite-1b-a400m", *SETTINGS, f"data.path={corpus}", f"run.dir={scratch / 'run'}",
        "selfplay.documents_per_step=1", "selfplay.solutions_per_task=4", "objective.updates_per_step=1",
        "actor.replay_routing=false",
    )  # fmt: skip
    record(config, scratch)
    own, theirs, details = compare(config, scratch, "ours")
    yield Figure("A whole ALIVE step of Granite with LoRA", ratios(theirs, own), "{:.2f}×", at_least=3, details=details)


def worked_problem(seed: int) -> str:
    """Has the form and about the length of one of GSM8K's."""
    crates, jars, broken, price = random.Random(seed).sample(range(4, 16), 4)
    total, left = crates * jars, crates * jars - broken
    return (
        f"A grocer orders {crates} crates of jam, and each crate holds {jars} jars. On the way to the shop, {broken} "
        f"jars break. She sells all the others for ${price} each. How much money does she take?\n"
        f"She orders {crates}*{jars}=<<{crates}*{jars}={total}>>{total} jars.\n"
        f"She can sell {total}-{broken}=<<{total}-{broken}={left}>>{left} of them.\n"
        f"So she takes {left}*{price}=$<<{left}*{price}={left * price}>>{left * price}."
    )


def compare(config: Config, scratch: Path, products: str) -> tuple[list[float], list[float], str]:
    """Has the peer do what was recorded. Returns the seconds of our steps and of the peer's."""
    model, result = locate_model(config.model.path), scratch / "peer.json"
    environment = os.environ | (server_environment(config, model) if config.lora.adapters else {})
    command = [sys.executable, "-m", "tools.bench.peer_steps", str(scratch / WORK), str(result), products]
    subprocess.run(command, env=environment, check=True)
    own, theirs = RunFolder(config.run.dir).read_metrics()[1:], json.loads(result.read_text())[1:]
    for ours, peers in zip(own, theirs, strict=True):
        if not math.isclose(*(norms := (ours["grad_norm"], peers["grad_norm"])), rel_tol=0.05 if ON_GPU else 1e-3):
            raise SystemExit(f"The two sides did different work, with gradient norms {norms}.")

    def middle(rows: list[dict[str, float]], key: str) -> float:
        return median(row[key] for row in rows)

    own_seconds, their_seconds = [row["seconds/step"] for row in own], [row["step"] for row in theirs]
    details = (
        f"ours {spread(own_seconds)}: generating {middle(own, 'seconds/wait'):.1f} s, updating "
        f"{middle(own, 'seconds/update'):.1f} s, syncing {middle(own, 'seconds/publish'):.1f} s; the peer's "
        f"{spread(their_seconds)}: generating {middle(theirs, 'generating'):.1f} s; "
        f"{middle(own, 'tokens/generated'):,} tokens generated, and {middle(own, 'tokens/trained'):,} trained of "
        f"{middle(own, 'tokens/unshared'):,}"
    )
    return own_seconds, their_seconds, details


def record(config: Config, scratch: Path) -> None:
    """Takes our steps, and writes down their work. Our processes then end, so that the peer has all the memory."""
    adapter = scratch / "adapter" if config.lora.adapters else None
    exchanges: dict[tuple[int, str], list[Exchange]] = defaultdict(list)
    inputs, sample = preflight(config), Sampler.sample
    inputs.folder.path.mkdir(exist_ok=True)

    async def sample_and_note(sampler: Sampler, role: str, prompt: Ids, place: Place) -> Output:
        output = await sample(sampler, role, prompt, place)
        _, step, *_ = place
        exchanges[step, role].append((prompt.tolist(), output.ids.tolist()))
        return output

    with patch.object(Sampler, "sample", sample_and_note), started(inputs.config, inputs.policy) as policies:
        with open_loop(inputs, SelfPlaySource(inputs, Stop()), policies, Stop()) as loop:
            asyncio.run(loop.run())
        if adapter:
            adapter.mkdir()
            policies.take_turn(policies.main).ranks.export_adapter(adapter, config.model.path)

    steps = []
    for step in range(1, 2 + REPEATS):
        (update,) = split_into_updates(read_samples(inputs.folder.samples_file(step), 2**31), config.objective)
        trained = []
        for item in update:
            prompt, response, advantage = item.sample.prompt_ids, item.sample.response_ids, item.sample.advantage
            weight = item.loss_weight * (1 if advantage is None else advantage) / len(response)
            trained.append(Trained(prompt.tolist(), response.tolist(), weight))
        steps.append(Step([exchanges[step, role] for role in ROLES if exchanges[step, role]], trained))
    steps[0] = Step([role[:2] for role in steps[0].roles], steps[0].trained[:2])  # Enough to warm the peer up.
    (scratch / WORK).write_bytes(pickle.dumps((locate_model(config.model.path), adapter, steps)))
