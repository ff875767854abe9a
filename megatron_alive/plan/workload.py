"""What a run generates, trains and asks of an API in each of its phases, whatever its layout.

In the middle of the range a step plays one round, every task is valid, and every solution is reviewed and trained on.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_alive.config.benchmarks import BENCHMARK_SIZES, HELD_OUT, samples_for
from megatron_alive.config.schema import Config, EndpointConfig
from megatron_alive.config.variants import ExternalModel, Phase, Phases, Replay, ServedModel, Staged, resolve
from megatron_alive.plan.lengths import End, Length, Lengths
from megatron_alive.plan.measured import Writer
from megatron_alive.selfplay.filling import may_refill
from megatron_alive.selfplay.lengths import BYTES_PER_TOKEN, rough_template_tokens

QUESTION_TOKENS = 256  # a guess at the prompt of a benchmark's question
# At the low end this fraction passes each filter: the gate on reviews, R-Zero's band, a match, unequal rewards.
LEAST_PASSING = 0.2


@dataclass(frozen=True)
class Tokens:
    """One step's token counts."""

    generations: int
    sampled: int
    trained: int
    trained_unshared: int  # if every sample had its own copy of a shared prefix


@dataclass(frozen=True)
class Generations:
    """One role's outputs for one record of the corpus, or the answers to one eval set."""

    role: str
    prefixes: int  # how many different beginnings the prompts have
    prefix_tokens: int
    outputs: int
    length: Length
    own_prompt_tokens: int = 0  # what each prompt adds to its prefix

    @property
    def mean_tokens(self) -> int:
        return self.length.mean

    def thinned(self, share: float) -> "Generations":
        """Returns what is left if only this fraction of the tasks goes on."""
        prefixes, outputs = (max(1, math.ceil(count * share)) for count in (self.prefixes, self.outputs))
        return replace(self, prefixes=prefixes, outputs=outputs)


@dataclass(frozen=True)
class Calls:
    """One step's calls to an API. Tokens and seconds are those of one call."""

    api: Writer
    count: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    at_once: int
    is_awaited: bool  # by the GPUs


@dataclass(frozen=True)
class Step:
    """The work of a step of one phase."""

    records: int
    rounds: int  # in which so many records are played, one round after another
    plays_ahead: bool  # while earlier steps are played, if the run lags
    syncs: bool
    roles: tuple[Generations, ...]  # those that the servers play, each after the one before it
    calls: tuple[Calls, ...]
    solutions: Generations  # also if they are given
    reviews: Generations  # also if a teacher writes them
    tokens: Tokens


@dataclass(frozen=True)
class Workload:
    """A whole run, at one end of the range."""

    steps: int
    phases: Phases
    by_phase: dict[Phase, Step]
    step: Step  # the one that is timed; at first that of the last phase
    evaluation: tuple[Generations, ...]
    evaluates_every: int

    @property
    def records(self) -> int:
        return self.step.records

    @property
    def roles(self) -> tuple[Generations, ...]:
        return self.step.roles

    def steps_after(self, step: int) -> list[tuple[Step, int]]:
        """Returns each kind of step that follows this one, with its count."""
        counts = _phase_counts(self.phases, self.steps) - _phase_counts(self.phases, step)
        return [(self.by_phase[phase], count) for phase, count in counts.items()]

    def evaluations(self, steps: int, after_step: int = 0) -> int:
        """Returns how often a run of so many steps is scored, from its start or after a step."""
        if not self.evaluation or after_step >= steps:
            return 0
        every = self.evaluates_every or steps
        return (after_step == 0) + math.ceil(steps / every) - after_step // every


def run_workload(config: Config, lengths: Lengths | None = None) -> Workload:
    """Without `lengths`, it is that of the middle of the range, with nothing measured."""
    lengths, resolved = lengths or Lengths(config.plan), resolve(config)
    phases, only_generates = resolved.phases, resolved.batches == Staged("generate")
    steps = phases.warmup_steps if only_generates else config.run.steps
    by_phase = {phase: _step(config, phase, lengths) for phase in _phase_counts(phases, max(1, steps))}

    def generated(last: int) -> int:
        return sum(count * by_phase[phase].tokens.sampled for phase, count in _phase_counts(phases, last).items())

    if config.run.tokens and not only_generates:
        steps = bisect_left(range(steps), config.run.tokens, key=generated)
    *_, last_step = by_phase.values()
    evaluation = () if only_generates else tuple(_answers(config, lengths, last_step.solutions))
    if config.eval.self_correction:
        evaluation += tuple(own for answers in evaluation for own in _corrections(answers, last_step.reviews.length))
    return Workload(steps, phases, by_phase, last_step, evaluation, config.eval.every)


def _phase_counts(phases: Phases, steps: int) -> Counter[Phase]:
    """Counts a run's first steps by their phases. A phase stands for all that are like it by its first step."""
    warmup = min(steps, phases.warmup_steps)
    first_turn, second_turn = phases.turns or (1, 0)
    cycles, rest = divmod(steps - warmup, first_turn + second_turn)
    in_first_turn = cycles * first_turn + min(rest, first_turn)
    counts = (1, warmup), (warmup + 1, in_first_turn), (warmup + first_turn + 1, steps - warmup - in_first_turn)
    return Counter({phases.at(step): count for step, count in counts if count})


def _step(config: Config, phase: Phase, lengths: Lengths) -> Step:
    selfplay, prompts, resolved = config.selfplay, config.prompts, resolve(config)
    is_warmup = phase.step <= resolved.phases.warmup_steps
    staged = resolved.batches.stage if is_warmup and isinstance(resolved.batches, Staged) else None
    plays = not isinstance(resolved.batches, Replay) and staged != "train"
    refills = may_refill(phase.terms, config.objective)
    rounds = config.objective.max_rounds if refills and lengths.end is End.HIGH else 1
    passing = LEAST_PASSING if lengths.end is End.LOW else 1.0
    records, is_external = selfplay.records_per_step, isinstance(resolved.constructor, ExternalModel)

    templates, is_problem = rough_template_tokens(prompts), selfplay.task == "problem"
    construction = lengths.of("constructor", prompts.constructor.max_tokens)
    query = lengths.prompt(
        "solver", templates["solver"] + (construction.mean if is_problem else config.data.max_tokens)
    )
    document = min(config.data.max_tokens, max(1, query - templates["solver"]))
    tasks = selfplay.tasks_per_record
    construct = Generations(
        "constructor", 1, templates["constructor"] + (0 if is_problem else document), tasks, construction
    )

    solutions = tasks * selfplay.solutions_per_task if selfplay.solver == "policy" else tasks
    solve = Generations("solver", tasks, query, solutions, lengths.of("solver", prompts.solver.max_tokens))
    roles, calls = [], []
    if is_external:
        count = rounds * records * tasks
        calls.append(_calls("external", config.constructor, count, construct.prefix_tokens, lengths))
        solve = solve.thinned(lengths.valid("external"))
    elif isinstance(resolved.constructor, ServedModel):
        roles.append(construct)
        solve = solve.thinned(lengths.valid("constructor"))
    if is_problem:
        roles.append(replace(solve, outputs=solve.prefixes * selfplay.votes))
        solve = solve.thinned(passing)
    solves = not (is_problem and phase.terms == {"constructor"})  # That term's reward needs only the votes.
    if solves and selfplay.solver == "policy":
        roles.append(solve)

    limit = prompts.reviewer.max_tokens
    length = lengths.distilled(limit) if resolved.phases.has_teacher else lengths.of("reviewer", limit)
    review = Generations(
        "reviewer", solve.prefixes, templates["reviewer"] + document, solve.outputs, length, solve.mean_tokens
    )
    reviews_all = is_warmup or selfplay.reviews == "all" or phase.terms & {"distill", "sdpo"}
    review = review if reviews_all or selfplay.solver_reward != "paper" else review.thinned(passing)
    # Up to this fraction of the solutions is wrong, and so is reviewed and tried again.
    retried = min(1.0, selfplay.second_attempts / selfplay.solutions_per_task)
    if "retry" in phase.terms:
        review = replace(review, outputs=max(review.outputs, solve.thinned(retried).outputs))
    taught = 0.0  # the fraction of the reviews that the teacher writes
    if solves and phase.reviewer == "teacher":
        taught = min(1.0, config.teacher.reviews_per_step / (rounds * records * solutions)) or 1.0
        message = (
            len((prompts.system + config.teacher_template).encode()) // BYTES_PER_TOKEN + document + solve.mean_tokens
        )
        count = round(taught * rounds * records * review.outputs)
        calls.append(_calls("teacher", config.teacher, count, message, lengths, is_awaited=not staged))
    if solves and phase.reviewer != "none" and taught < 1 and phase.terms != {"distill"}:
        roles.append(review.thinned(1 - taught))
    if solves and "retry" in phase.terms:
        again = replace(
            solve, outputs=solve.thinned(retried).outputs, own_prompt_tokens=solve.mean_tokens + review.mean_tokens
        )
        roles += [again] * (2 if selfplay.retry_control else 1)

    if not plays:
        roles, calls = [], []
    # Under DAPO's filter the solver's groups are filled up to one round's, and the other terms take every round.
    shares = dict.fromkeys(phase.terms, float(rounds)) | {"solver": passing, "sft": passing, "distill": rounds * taught}
    shares["retry"] = rounds * passing * retried
    terms = {} if staged == "generate" else {term: shares[term] for term in phase.terms}
    shared, unshared = _trained_tokens(terms, construct, solve, review, prompts.fcp.feedback_first)
    tokens = Tokens(
        generations=rounds * records * sum(role.outputs for role in roles),
        sampled=rounds * records * sum(role.outputs * role.mean_tokens for role in roles),
        trained=round(records * shared),
        trained_unshared=round(records * unshared),
    )
    return Step(records, rounds, not (refills or staged), not staged, tuple(roles), tuple(calls), solve, review, tokens)


def _calls(
    api: Writer, endpoint: EndpointConfig, count: int, prompt_tokens: int, lengths: Lengths, is_awaited: bool = True
) -> Calls:
    limits = [endpoint.options.get(key) for key in ("max_completion_tokens", "max_tokens")]
    limit = next((own for own in limits if isinstance(own, int) and own > 0), endpoint.max_tokens)
    output = lengths.of(api, limit).mean
    seconds = output / lengths.tokens_per_second(api)
    return Calls(api, count, lengths.prompt(api, prompt_tokens), output, seconds, endpoint.max_requests, is_awaited)


def _trained_tokens(
    terms: dict[str, float], construct: Generations, solve: Generations, review: Generations, feedback_first: bool
) -> tuple[float, float]:
    """Returns the tokens that one record gives to train on, with shared prefixes and without.

    `terms` has the fraction of its possible samples that each term gets.
    """
    # These two terms' samples hold a solution and its critique. With `feedback_first`, FCP's query follows that.
    both = replace(review, own_prompt_tokens=solve.mean_tokens)
    fcp = replace(both, prefix_tokens=solve.prefix_tokens)
    if feedback_first:
        fcp = replace(both, prefix_tokens=0, own_prompt_tokens=solve.mean_tokens + solve.prefix_tokens)
    samples = {"constructor": construct, "fcp": fcp, "distill": both, "reviewer": both}
    shared = unshared = 0.0
    prefixes: dict[str, float] = {}  # The solver's query is one prefix for all the terms that begin with it.
    for term, share in terms.items():
        own = samples.get(term, solve)
        shared += share * own.outputs * (own.own_prompt_tokens + own.mean_tokens)
        unshared += share * own.outputs * (own.prefix_tokens + own.own_prompt_tokens + own.mean_tokens)
        prompt = term if term in ("constructor", "distill", "reviewer") else "solver"
        prefixes[prompt] = max(prefixes.get(prompt, 0), share * own.prefixes * own.prefix_tokens)
    return shared + sum(prefixes.values()), unshared


def _answers(config: Config, lengths: Lengths, solutions: Generations) -> Iterator[Generations]:
    """Yields the answers to each eval set. A user's own benchmark counts only with `eval.limit`."""
    settings = config.eval
    for name in resolve(config).benchmarks:
        size = BENCHMARK_SIZES.get(name, settings.limit)
        if questions := min(size, settings.limit or size):
            answers = questions * samples_for(settings, name)
            yield Generations("solver", questions, QUESTION_TOKENS, answers, lengths.guessed(settings.max_tokens))
    if config.holds_out:
        masks = settings.heldout_documents * (settings.masks_per_document if config.selfplay.cuts_documents else 1)
        yield replace(solutions, prefixes=masks, outputs=masks * samples_for(settings, HELD_OUT))


def _corrections(answers: Generations, review: Length) -> tuple[Generations, Generations]:
    """Returns the reviews of an eval set's answers, and the second attempts."""
    reviews = replace(answers, role="reviewer", length=review, own_prompt_tokens=answers.mean_tokens)
    return reviews, replace(answers, own_prompt_tokens=answers.mean_tokens + review.mean)
