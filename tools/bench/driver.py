"""The driver's own work at the paper's size, beside the JSON and tokenising that no driver could avoid."""

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any
from unittest.mock import patch

import orjson

from megatron_alive.actor.data_parallel import shard_updates
from megatron_alive.actor.settings import actor_settings
from megatron_alive.base import tasks
from megatron_alive.base.stop import Stop
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.sources import Progress
from megatron_alive.models.locate import locate_model
from megatron_alive.objective.samples import split_into_updates
from megatron_alive.process.placement import decide_sharing
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.recorder import Recorder
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Request
from megatron_alive.rollout.servers import ServerPool
from megatron_alive.text.tokenizer import Tokenizer
from tools.bench.figures import REPEATS, Figure, ratios, spread, timed
from tools.bench.live import Recorded
from tools.bench.ours import configured
from tools.bench.stand_in import SPANS, replies, writer
from tools.bench.work import SMOL

RANKS = 16
STEPS = 2 * REPEATS  # that the corpus lasts


class Driver:
    """Plays, packs, serialises and records a step, for ranks that are not there."""

    def __init__(self, scratch: Path, url: str, documents: int, length: int) -> None:
        self.tokenizer, corpus = Tokenizer(locate_model(SMOL)), scratch / "corpus.jsonl"
        write, spans = writer(self.tokenizer, length), " ".join(SPANS)
        texts = [self.tokenizer.encode(f"{spans}. {self.tokenizer.decode(write(n))}") for n in range(STEPS * documents)]
        corpus.write_text("".join(json.dumps({"text": self.tokenizer.decode(t[: length - 1])}) + "\n" for t in texts))
        self._progress = (Progress(step, step * documents) for step in range(STEPS))
        self._config = config = configured(
            f"model.path={SMOL}", f"data.path={corpus}", f"data.max_tokens={length}", f"run.dir={scratch}",
            f"selfplay.documents_per_step={documents}", f"prompts.solver.max_tokens={length}",
            f"prompts.reviewer.max_tokens={length}", f"parallel.data={RANKS}", "actor.row_tokens=16384",
            "run.tensorboard=false",
        )  # fmt: skip
        inputs, self._folder = preflight(config), RunFolder(scratch)
        self._architecture = inputs.policy.architecture
        servers = ServerPool(
            config.rollout,
            [],
            [url],
            decide_sharing(inputs.resolved.models, config.rollout, on_gpu=False),
            scratch,
            Stop(),
        )
        servers.roster.admit([url])  # The stand-in has no route for its health.
        self.policies = Policies([Policy(inputs.policy, None, servers)])
        self.live = Recorded(inputs, Stop())

    def play(self) -> None:
        """Each step has other documents and other replies."""
        self.batch = self.live.play_alone(self.policies, next(self._progress))

    def step(self) -> None:
        self.play()
        config, batch = self._config, self.batch
        updates = split_into_updates(batch.samples, config.objective)
        sharded = shard_updates(updates, actor_settings(config), self._architecture, importance_weights=False)
        self.sent = [len(pickle.dumps(own)) for own in sharded]
        with closing(Recorder(self._folder, config)) as recorder:
            recorder.record_step(1, batch.metrics, batch)


@contextmanager
def stand_in(length: int) -> Iterator[str]:
    command = [sys.executable, "-m", "tools.bench.stand_in", str(locate_model(SMOL)), str(length)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def measure(scratch: Path) -> Iterator[Figure]:
    own, bare = [], []
    with stand_in(1024) as url:
        driver = Driver(scratch, url, 32, 1024)
        reply = replies(driver.tokenizer, 1024)
        for _ in range(REPEATS):
            own.append(timed(driver.step, time.process_time))
            bare.append(_bare_seconds(driver, reply))
    if len(driver.live.exchanges) != 8448:
        raise SystemExit(f"The driver did not do the stated work, but {len(driver.live.exchanges)} generations.")
    sent = f"{max(driver.sent) / 1e6:.1f} MB to the fullest of {RANKS} ranks"
    details = f"{spread(own)} of processor time against {spread(bare)}; {sent}"
    yield Figure("The driver over bare JSON and tokenising", ratios(own, bare), "{:.2f}×", at_most=0.6, details=details)


class _OnTheLoop(Executor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(function(*arguments, **options))
        return done


def event_loop(scratch: Path) -> Iterator[Figure]:
    """The baseline does all its work on the event loop, and asks for the reviews' log-probabilities too."""
    send = Client._send

    def with_logprobs(client: Client, request: Request, server: Any) -> Any:
        return send(client, replace(request, wants_logprobs=True), server)

    own, baseline = [], []
    with stand_in(1024) as url:
        driver = Driver(scratch, url, 8, 1024)
        for _ in range(REPEATS):
            own.append(timed(driver.play, time.thread_time))
            with patch.object(tasks, "_threads", _OnTheLoop()), patch.object(Client, "_send", with_logprobs):
                baseline.append(timed(driver.play, time.thread_time))
    details = f"{spread(own)} of processor time against {spread(baseline)}"
    yield Figure(
        "The event loop's share of a step's work", ratios(own, baseline), "{:.0%}", at_most=0.25, details=details
    )


def _bare_seconds(driver: Driver, reply: Callable[[int, bool], bytes]) -> float:
    """Each distinct prompt is tokenised once, each request written, and each reply read and detokenised."""
    tokenizer, requests = driver.tokenizer, [request for request, _ in driver.live.exchanges]
    prompts = {
        ids.tobytes(): ids for ids in [r.prompt_ids for r in requests] + [s.prompt_ids for s in driver.batch.samples]
    }
    texts = [tokenizer.decode(ids.tolist()) for ids in prompts.values()]
    library = tokenizer._with_controls  # Our own way of decoding is part of what is measured.

    def tokenise() -> None:
        for text in texts:
            tokenizer.encode(text)

    def exchange(answered: list[tuple[Request, bytes]]) -> None:
        for request, content in answered:
            orjson.dumps({"token_ids": request.prompt_ids}, option=orjson.OPT_SERIALIZE_NUMPY)
            library.decode_batch([orjson.loads(content)["choices"][0]["token_ids"]], skip_special_tokens=False)

    seconds = timed(tokenise, time.process_time)
    for some in batched(requests, 256):  # All the replies at once would take a gigabyte.
        answered = [(request, reply(request.seed, True)) for request in some]
        seconds += timed(partial(exchange, answered), time.process_time)
    return seconds
