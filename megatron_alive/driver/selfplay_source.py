"""Makes a step's batch by self-play on the servers."""

import asyncio
import gc
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from megatron_alive.base.errors import ServerError, UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import off_the_loop, run_with_checks
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import EndpointConfig
from megatron_alive.config.variants import Phase
from megatron_alive.corpus.document import Document
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.sources import BatchSource, Progress
from megatron_alive.objective.samples import Metrics, Sample
from megatron_alive.objective.terms import POLICY_TERMS
from megatron_alive.records.batch import Batch
from megatron_alive.records.left_out import write_left_out
from megatron_alive.rollout.client import Client, requests_per_server
from megatron_alive.rollout.endpoint import Endpoint, EndpointRefusal, RateLimit
from megatron_alive.rollout.replies import Replies, Reply
from megatron_alive.rollout.request import Completion, Request
from megatron_alive.selfplay.episode import Episode
from megatron_alive.selfplay.example import example, failing_outputs
from megatron_alive.selfplay.filling import fill_step, may_refill, with_shuffled_advantages
from megatron_alive.selfplay.metrics import selfplay_metrics
from megatron_alive.selfplay.play import SelfPlay
from megatron_alive.selfplay.reviewers import Reviewer, ReviewMonitor, check_distilled
from megatron_alive.selfplay.roles import RoleModels, choose_roles
from megatron_alive.selfplay.sampler import Sampler
from megatron_alive.text.thinking import strip_thinking


class StepRequests:
    """One step's requests to one model's servers. They go before those of later steps."""

    def __init__(self, client: Client, step: int, versions: Mapping[str, int]) -> None:
        self._client = client
        self._step = step
        self._versions = versions
        self.cached_tokens = 0
        self.tokens_by_server: Counter[str] = Counter()

    async def generate(self, request: Request) -> Completion:
        completion = await self._client.generate(replace(request, priority=self._step, versions=self._versions))
        self.cached_tokens += completion.cached_tokens
        self.tokens_by_server[completion.server] += len(completion.ids)
        return completion


class SelfPlaySource(BatchSource):
    client_kind = Client

    def __init__(self, inputs: Inputs, stop: Stop) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._phases = inputs.resolved.phases
        self._stop = stop
        self._review_monitor = ReviewMonitor()
        self._replies = {name: Replies(inputs.folder.replies_file(name)) for name in ("teacher", "constructor")}
        self.teacher_stand_in: Reviewer | None = None  # gets the teacher's questions in its place

    def check(self, after_step: int) -> None:
        for name, endpoint in self._inputs.resolved.endpoints(after_step).items():
            probe_endpoint(name, endpoint, self._stop)

    @asynccontextmanager
    async def opened(self, policies: Policies) -> AsyncIterator[None]:
        _spare_imports_from_collections()
        self._policies = policies
        self._limits = {name: RateLimit(getattr(self._config, name).max_requests) for name in self._replies}
        at_once = self._requests_per_server()
        async with AsyncExitStack() as stack:
            clients = [policy.servers.client(self.client_kind, at_once) for policy in policies.all]
            self._clients = [await stack.enter_async_context(client) for client in clients]
            self._reader = stack.enter_context(ThreadPoolExecutor(1))  # One, so steps read in the order they ask.
            yield

    def needs_servers(self, step: int) -> bool:
        return True

    def documents_in(self, step: int) -> int | None:
        config = self._config
        return None if may_refill(self._phases.at(step).terms, config.objective) else config.selfplay.records_per_step

    def play_alone(self, policies: Policies, progress: Progress) -> Batch:
        """Plays one step outside a training loop, with the weights that were last published."""

        async def attempt() -> Batch:
            async with self.opened(policies):
                return await run_with_checks(self.gather(progress), self._stop.check)

        return asyncio.run(policies.despite_losses(attempt, "in one step"))

    async def gather(self, progress: Progress) -> Batch:
        config, policies = self._config, self._policies.all
        current = self._phases.at(progress.step + 1)
        # The weights can get newer during the step, up to those that its own update starts from.
        oldest = self._policies.published_step or 0
        requests = [
            StepRequests(client, current.step, policy.versions(oldest, max(oldest, progress.step)))
            for policy, client in zip(policies, self._clients, strict=True)
        ]
        samplers = [self._sampler(policy, own, current) for policy, own in zip(policies, requests, strict=True)]

        async with self._endpoint("teacher") as teacher, self._endpoint("constructor") as external:
            models = RoleModels(
                policy=samplers[0], second_model=samplers[-1], teacher=teacher.ask, external=external.ask
            )
            roles = choose_roles(config, current, models, progress.evidence.trust, self.teacher_stand_in)
            selfplay = SelfPlay(config.selfplay, config.objective, models.policy, roles)

            async def play_round(first: int) -> list[Episode]:
                position, number = progress.documents + first, config.selfplay.records_per_step
                documents = await asyncio.wrap_future(self._reader.submit(self._documents, position, number))
                return await selfplay.play(documents, config.run.seed, current.step, first)

            episodes, samples = await fill_step(play_round, current.terms, config.objective, config.selfplay)
            self.check_step(episodes, samples, current, teacher, external)
        for client in self._clients:  # An evaluation may need the sockets next.
            await client.close_idle_connections()
        metrics = teacher.metrics() | external.metrics() | self._server_metrics(requests)
        metrics["terms/policy"] = len(current.terms.intersection(POLICY_TERMS))
        if roles.gate.trust is not None:
            metrics["reviewer/trust"] = roles.gate.trust
        return await off_the_loop(self._batch, episodes, samples, metrics, current.step, oldest)

    def _documents(self, first: int, number: int) -> list[Document]:
        if self._config.selfplay.task == "problem":
            return [Document("")] * number
        corpus = self._inputs.corpus
        assert corpus
        documents = corpus.documents(first, number)
        if corpus.decontamination:
            write_left_out(self._inputs.folder, corpus.decontamination)
        return documents

    def _batch(self, episodes: list[Episode], samples: list[Sample], metrics: Metrics, step: int, oldest: int) -> Batch:
        """A sample that no server wrote, such as a teacher's review, gets the version at which its step began."""
        config = self._config
        if config.objective.shuffle_advantages:
            samples = with_shuffled_advantages(samples, (config.run.seed, step))
        is_warmup = step <= self._phases.warmup_steps
        return Batch(
            samples=[replace(sample, version=oldest) if sample.version is None else sample for sample in samples],
            documents=len(episodes),
            metrics=selfplay_metrics(episodes, is_warmup) | metrics | {"documents": len(episodes)},
            episodes=[episode.record() for episode in episodes[: config.run.episodes_kept]],
            example=example(episodes),
            failing_outputs=failing_outputs(episodes),
            probe=_probe(episodes),
        )

    def _server_metrics(self, requests: list[StepRequests]) -> Metrics:
        metrics: Metrics = {"tokens/cached": sum(own.cached_tokens for own in requests)}
        if tokens := requests[0].tokens_by_server:
            metrics["servers/max_load"] = max(tokens.values()) * self._policies.main.servers.size / tokens.total()
        return metrics

    def _endpoint(self, name: str) -> Endpoint:
        settings = getattr(self._config, name)
        return Endpoint(name, settings, self._replies[name], self._config.prompts.system, self._limits[name])

    def _requests_per_server(self) -> int:
        config = self._config
        servers = sum(policy.servers.size for policy in self._policies.all)
        if self._inputs.eval_sets:  # An evaluation meanwhile takes as many sockets again.
            servers += self._policies.main.servers.size
        to_endpoints = sum(endpoint.max_requests for endpoint in (config.teacher, config.constructor) if endpoint.url)
        return requests_per_server(config.rollout.max_requests, servers, to_endpoints)

    def _sampler(self, policy: Policy, requests: StepRequests, current: Phase) -> Sampler:
        config, inputs = self._config, policy.inputs
        assert inputs.prompts
        wants_routes = bool(policy.actor) and config.actor.replays_sampler_routes(inputs.architecture.experts)
        temperature, top_p = config.selfplay.temperature, config.selfplay.top_p
        trains_reviews = "reviewer" in current.terms
        return Sampler(
            inputs.prompts, inputs.context, temperature, requests.generate, wants_routes, top_p, trains_reviews
        )

    def check_step(
        self, episodes: list[Episode], samples: list[Sample], current: Phase, teacher: Endpoint, external: Endpoint
    ) -> None:
        """Warns or raises if the teacher or an external constructor answered, but with nothing of use."""
        tasks = [task for episode in episodes for task in episode.tasks]
        attempts = [solution.attempt for task in tasks for solution in task.solutions]
        by_teacher = [attempt for attempt in attempts if attempt.review and attempt.review.author == "teacher"]
        readable = [attempt.score is not None for attempt in by_teacher]
        self._review_monitor.check(readable, teacher)
        if "distill" in current.terms:
            check_distilled(sum(sample.term == "distill" for sample in samples), sum(readable))
        if external.counts and not any(task.output.text for task in tasks):
            raise ServerError(f"The constructor's endpoint wrote nothing in a whole step; {external.last_refusal}")


@cache  # Once is enough, and any garbage of the time stays for ever.
def _spare_imports_from_collections() -> None:
    """A step's requests set off a dozen full collections, and each would stop the event loop to visit all of torch."""
    gc.freeze()


def _probe(episodes: list[Episode]) -> Sample | None:
    """Returns an output by which a step that trains only on texts, as in a warm-up, can still measure the gap."""
    tasks = [task for episode in episodes for task in episode.tasks]
    outputs = [solution.attempt.output for task in tasks for solution in task.solutions] + [t.output for t in tasks]
    for output in outputs:
        if output.author == "policy" and output.logprobs is not None and len(output.ids):
            return Sample(0, "solver", output.prompt_ids, output.ids, 0.0, output.logprobs, weight=0.0)
    return None


def probe_endpoint(name: str, settings: EndpointConfig, stop: Stop) -> None:
    """Sends one message, and raises if the key, model or options are refused. One that is down is awaited."""

    async def probe(scratch: Path) -> Reply:
        async with Endpoint(name, settings, Replies(scratch / "probe.jsonl")) as endpoint:
            return await run_with_checks(endpoint.probe(), stop.check)

    print(f"Trying the {name} at {settings.url}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            reply = asyncio.run(probe(Path(scratch)))
        except EndpointRefusal as refusal:
            raise UserError(str(refusal)) from None
    if reply.cut_off and not strip_thinking(reply.text).strip():
        warn(
            f"The {name} spent all of {name}.max_tokens ({settings.max_tokens}) on thinking about a trivial message. "
            f"Raise that, or turn its thinking down in {name}.options."
        )
