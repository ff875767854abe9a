"""A recipe's own roles and prompts, played by a script of model-written outputs instead of a server."""

import asyncio
from types import SimpleNamespace

import numpy as np

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.rollout.endpoint import Reply
from megatron_alive.rollout.request import Completion
from megatron_alive.selfplay.metrics import selfplay_metrics
from megatron_alive.selfplay.play import SelfPlay
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.roles import RoleModels, choose_roles
from megatron_alive.selfplay.sampler import Sampler


def play_step(tokenizer, script, *settings, documents, step=1, trust=0.0, context=10**5):
    """`script` takes a prompt's text, and returns the output. It also answers for the teacher.

    An output that ends in … is cut off. One with control tokens is a list of ids, and is cut off unless it stops.
    """
    config, requests = load_config("model.path=unused", *settings), []

    async def generate(request):
        requests.append(request)
        output = script(tokenizer.decode(request.prompt_ids.tolist()))
        if isinstance(output, str):
            ids, cut_off = tokenizer.encode(output), output.endswith("…")
        else:
            ids, cut_off = output, output[-1] not in request.stop_ids
        return Completion(np.array(ids, np.int32), np.full(len(ids), -2, np.float32), cut_off)

    async def ask(message, _):
        return Reply(script(message), False, 0)

    resolved = resolve(config)
    prompts, current = Prompts(resolved.prompts, tokenizer), resolved.phases.at(step)
    policy = Sampler(prompts, context, 1.0, generate, trains_reviews="reviewer" in current.terms)
    roles = choose_roles(config, current, RoleModels(policy, policy, ask, ask), trust)
    episodes = asyncio.run(SelfPlay(config.selfplay, config.objective, policy, roles).play(documents, 0, step))
    filters = config.objective.filter_groups
    return SimpleNamespace(
        tasks=[task for episode in episodes for task in episode.record()["tasks"]],
        samples=[sample for n, episode in enumerate(episodes) for sample in episode.samples(n, current.terms, filters)],
        metrics=selfplay_metrics(episodes),
        requests=requests,
        text=lambda ids: tokenizer.decode(ids.tolist()),
    )
