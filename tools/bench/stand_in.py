"""A server that answers at once, in vLLM's form, with responses of a given length that each role's parser accepts."""

import random
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson
from aiohttp import web

from megatron_alive.text.tokenizer import Tokenizer
from tools.bench.work import prose

SPANS = "quartz", "zephyr", "fjord", "sphinx", "gazebo", "nymph", "waltz", "vortex"
NOVEL_SHARE = 0.1  # of the tokens


def writer(tokenizer: Tokenizer, length: int) -> Callable[[int], list[int]]:
    """Returns a function that writes another text for each seed, so that no cache finds more than in real replies.

    The sample corpus has few words. So random syllables replace some of the tokens, and each makes a new word.
    """
    stream = np.array(tokenizer.encode(prose(0, 4 * length)))
    spellings = {token: tokenizer.decode([token]) for token in range(tokenizer.size)}
    syllables = np.array([token for token, text in spellings.items() if text.isascii() and text.isalpha()])

    def write(seed: int) -> list[int]:
        rng = np.random.default_rng(seed)
        start = rng.integers(len(stream) - length)
        is_novel = rng.random(length) < NOVEL_SHARE
        return np.where(is_novel, rng.choice(syllables, length), stream[start : start + length]).tolist()

    return write


def replies(tokenizer: Tokenizer, length: int) -> Callable[[int, bool], bytes]:
    """Returns a function that gives the reply to a seed, with log-probabilities or without."""
    write, rng = writer(tokenizer, length), random.Random(0)
    content = [{"token_id": token, "logprob": -rng.expovariate(1), "rank": 1} for token in write(0)]
    logprobs = orjson.Fragment(orjson.dumps({"content": [entry | {"top_logprobs": [entry]} for entry in content]}))

    def reply(seed: int, with_logprobs: bool) -> bytes:
        span, score = SPANS[seed % len(SPANS)], random.Random(seed).random()
        end = tokenizer.encode(f" <span>{span}</span> <answer>{span}</answer>\n<score>{score:.2f}</score>")
        choice = {"token_ids": write(seed)[: length - len(end)] + end, "logprobs": logprobs if with_logprobs else None}
        return orjson.dumps({"choices": [choice | {"finish_reason": "stop", "weight_versions": None}], "usage": {}})

    return reply


def main(model: str, length: str) -> None:
    """Prints its port when it is ready."""
    reply = replies(Tokenizer(Path(model)), int(length))

    async def generate(request: web.Request) -> web.Response:
        sampling = orjson.loads(await request.read())["sampling_params"]
        return web.Response(body=reply(sampling["seed"], "logprobs" in sampling), content_type="application/json")

    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    app.router.add_post("/inference/v1/generate", generate)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, backlog=1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
