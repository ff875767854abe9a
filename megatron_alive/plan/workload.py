"""What a run generates and trains, whatever its layout.

Every task counts as valid and every solution as reviewed, and outputs take `plan.response_share` of their limit.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron_alive.config.benchmarks import BENCHMARK_SIZES, HELD_OUT, samples_for
from megatron_alive.config.schema import Config, EvalConfig, SelfPlayConfig, TeacherConfig
from megatron_alive.config.variants import Replay, ServedModel, resolve
from megatron_alive.selfplay.lengths import rough_template_tokens

QUESTION_TOKENS = 256  # a guess at the prompt of a benchmark's question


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
    max_tokens: int
    response_share: float
    own_prompt_tokens: int = 0  # what each prompt adds to its prefix

    @property
    def mean_tokens(self) -> int:
        return max(1, round(self.max_tokens * self.response_share))


@dataclass(frozen=True)
class Workload:
    steps: int
    records: int  # in a step
    roles: tuple[Generations, ...]  # those that the servers play, each after the one before it
    solutions: Generations  # also if they are given
    reviews: Generations  # also if a teacher writes them
    tokens: Tokens
    evaluation: tuple[Generations, ...]
    evaluates_every: int
    teacher_calls: int  # at most; without a teacher, what a warm-up would make
    has_teacher: bool

    def evaluations(self, steps: int) -> int:
        """Returns how often a run of so many steps is scored."""
        if not self.evaluation:
            return 0
        return 1 + (math.ceil(steps / self.evaluates_every) if self.evaluates_every else 1)


def step_workload(config: Config) -> Workload:
    """Returns the work of a step after any warm-up, and of an evaluation."""
    selfplay, prompts, share = config.selfplay, config.prompts, config.plan.response_share
    resolved = resolve(config)
    template_tokens = rough_template_tokens(prompts)
    document = config.data.max_tokens + template_tokens["constructor"]
    query = config.data.max_tokens + template_tokens["solver"]
    tasks = selfplay.tasks_per_record
    solutions = tasks * selfplay.solutions_per_task
    limit = prompts.solver.max_tokens

    construct = Generations("constructor", 1, document, tasks, prompts.constructor.max_tokens, share)
    solve = Generations("solver", tasks, query, solutions if selfplay.solver == "policy" else tasks, limit, share)
    review = Generations("reviewer", tasks, query, solutions, prompts.reviewer.max_tokens, share, solve.mean_tokens)
    roles = []
    if selfplay.solver == "policy" and not isinstance(resolved.batches, Replay):
        if isinstance(resolved.constructor, ServedModel):
            roles.append(construct)
        if selfplay.task == "problem":
            roles.append(Generations("solver", tasks, query, tasks * selfplay.votes, limit, share))
        roles.append(solve)
        if selfplay.reviewer == "policy":
            roles.append(review)

    evaluation = list(_benchmarks(resolved.benchmarks, config.eval, share))
    if config.holds_out:
        masks = config.eval.heldout_documents * (config.eval.masks_per_document if selfplay.cuts_documents else 1)
        evaluation.append(Generations("solver", masks, query, masks * samples_for(config.eval, HELD_OUT), limit, share))

    records = selfplay.records_per_step
    trained, unshared = _trained_tokens(resolved.phases.terms, construct, solve, review, prompts.fcp.feedback_first)
    tokens = Tokens(
        generations=records * sum(role.outputs for role in roles),
        sampled=records * sum(role.outputs * role.mean_tokens for role in roles),
        trained=records * trained,
        trained_unshared=records * unshared,
    )
    steps = config.run.steps
    if config.run.tokens and tokens.sampled:
        steps = min(steps, math.ceil(config.run.tokens / tokens.sampled))
    return Workload(
        steps=steps,
        records=records,
        roles=tuple(roles),
        solutions=solve,
        reviews=review,
        tokens=tokens,
        evaluation=tuple(evaluation),
        evaluates_every=config.eval.every,
        teacher_calls=_teacher_calls(selfplay, config.teacher, config.run.steps),
        has_teacher=bool(config.teacher.model),
    )


def _benchmarks(names: Iterable[str], settings: EvalConfig, response_share: float) -> Iterator[Generations]:
    """Yields the answers to each benchmark. A user's own counts only with `eval.limit`."""
    for name in names:
        size = BENCHMARK_SIZES.get(name, settings.limit)
        if questions := min(size, settings.limit or size):
            answers = questions * samples_for(settings, name)
            yield Generations("solver", questions, QUESTION_TOKENS, answers, settings.max_tokens, response_share)


def _trained_tokens(
    terms: frozenset[str], construct: Generations, solve: Generations, review: Generations, feedback_first: bool
) -> tuple[int, int]:
    """Returns the tokens that one record gives to train on, with shared prefixes and without."""
    shared = unshared = 0
    if "constructor" in terms:
        shared += construct.prefix_tokens + construct.outputs * construct.mean_tokens
        unshared += construct.outputs * (construct.prefix_tokens + construct.mean_tokens)
    # Every other term has a sample of each solution. Those of FCP and distillation hold its critique too.
    if samples := len(terms - {"constructor"}):
        after_query = samples * solve.mean_tokens + len(terms & {"fcp", "distill"}) * review.mean_tokens
        shared += solve.prefixes * solve.prefix_tokens + solve.outputs * after_query
        unshared += solve.outputs * (samples * solve.prefix_tokens + after_query)
    if "fcp" in terms and feedback_first:  # Its query follows the critique, so it is not shared.
        shared += solve.outputs * solve.prefix_tokens
    return shared, unshared


def _teacher_calls(selfplay: SelfPlayConfig, teacher: TeacherConfig, steps: int) -> int:
    reviewed_steps = {"teacher": steps, "policy": min(teacher.warmup_steps, steps)}.get(selfplay.reviewer, 0)
    reviews = selfplay.documents_per_step * selfplay.tasks_per_document * selfplay.solutions_per_task
    return reviewed_steps * min(reviews, teacher.reviews_per_step or reviews)
