"""Chooses the constructor, the solver and the reviewer that a config asks for at a step."""

from dataclasses import dataclass

from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.seeds import permuted_index
from megatron_alive.config import variants
from megatron_alive.config.schema import Config, SelfPlayConfig
from megatron_alive.config.variants import Phase
from megatron_alive.objective.terms import KINDS, Kind
from megatron_alive.rollout.endpoint import Ask
from megatron_alive.selfplay import constructors, reviewers, solvers
from megatron_alive.selfplay.matchers import built_in, load_matcher
from megatron_alive.selfplay.own_rewards import OwnRewards
from megatron_alive.selfplay.play import Roles
from megatron_alive.selfplay.problems import ProblemWriter, of_kept_problems
from megatron_alive.selfplay.reviewing import Gate
from megatron_alive.selfplay.sampler import Place, Sampler


@dataclass(frozen=True)
class RoleModels:
    """The models and endpoints that can take a role."""

    policy: Sampler
    second_model: Sampler
    teacher: Ask
    external: Ask


def choose_roles(
    config: Config, phase: Phase, models: RoleModels, trust: float, teacher: reviewers.Reviewer | None = None
) -> Roles:
    """Returns the roles for one step. `teacher`, if given, stands in for the live teacher."""
    selfplay, resolved = config.selfplay, variants.resolve(config)
    teacher = teacher or reviewers.teacher(models.teacher, config.teacher_template, models.policy.prompts)
    for_teacher = _draw_for_teacher(selfplay, config.teacher.reviews_per_step, config.run.seed, phase.step)
    limits = config.prompts.solver.max_tokens, config.prompts.constructor.max_tokens
    own_rewards = OwnRewards(selfplay.solver_reward, selfplay.constructor_reward, *limits)
    gives_hints = any(kind is Kind.HINTED and term in phase.terms for term, kind in KINDS.items())

    gate = Gate()
    if selfplay.reviews != "all" and phase.reviewer != "none" and phase.step > resolved.phases.warmup_steps:
        # Distillation, hints and a user's own reward take a review for what it is, whether or not it counts.
        gate = Gate(trust, reviews_all="distill" in phase.terms or gives_hints or own_rewards.has_solver_reward)
    # A program's spans are its author's choice, repeats and all.
    is_a_model = isinstance(resolved.constructor, variants.ServedModel | variants.ExternalModel)
    return Roles(
        _choose_constructor(resolved.constructor, selfplay, models),
        _choose_solver(selfplay, phase, models.policy),
        _choose_reviewer(phase, reviewers.sampled(models.policy), teacher, for_teacher),
        load_matcher(selfplay.matcher),
        own_rewards,
        gives_hints,
        gate,
        replaces_repeats=selfplay.replace_repeats and selfplay.task == "span" and is_a_model,
        retries=selfplay.second_attempts if "retry" in phase.terms else 0,
        trains_reviewer="reviewer" in phase.terms,
    )


def _choose_solver(selfplay: SelfPlayConfig, phase: Phase, policy: Sampler) -> solvers.Solver:
    if selfplay.solver == "given":
        return solvers.given(policy.prompts)
    if selfplay.task == "span":
        return solvers.sampled(policy)
    if phase.terms == {"constructor"}:  # Its reward needs only the votes.
        return solvers.nobody
    return of_kept_problems(solvers.sampled(policy))


def _choose_constructor(
    chosen: variants.Constructor, selfplay: SelfPlayConfig, models: RoleModels
) -> constructors.Constructor:
    match chosen:
        case variants.ServedModel(author):
            writer = models.policy if author == "policy" else models.second_model
            if selfplay.task == "span":
                return constructors.sampled(writer, author)
            matches = load_matcher(selfplay.matcher) or built_in(selfplay.matcher, selfplay.keeps_case(is_code=False))
            return ProblemWriter(writer, author, models.policy, selfplay.votes, selfplay.agreement, matches)
        case variants.ExternalModel():
            prompt = models.policy.prompts.config.constructor
            return constructors.external(models.external, prompt.template, prompt.pattern)
        case variants.RandomSpans(words):
            return constructors.programmed(constructors.random_span(words))
        case variants.FixedQuestions(template):
            return constructors.fixed_question(template, selfplay.runs_tests)
        case variants.OwnTaskSource(function):
            return constructors.programmed(load_plugin(function))


def _choose_reviewer(
    phase: Phase, policy: reviewers.Reviewer, teacher: reviewers.Reviewer, for_teacher: set[Place]
) -> reviewers.Reviewer:
    if phase.reviewer == "none":
        return reviewers.nobody
    if phase.reviewer == "policy":
        return policy
    if not for_teacher:  # It has no ration.
        return teacher
    # Where only distillation trains, the policy's own reviews of the rest would go unused.
    others = reviewers.nobody if phase.terms == {"distill"} else policy
    return reviewers.rationed(for_teacher, teacher, others)


def _draw_for_teacher(selfplay: SelfPlayConfig, reviews: int, seed: int, step: int) -> set[Place]:
    """Returns the (document, task, solution) of the solutions that the teacher reviews in a step.

    They are drawn before any solution exists, so that the draw does not favour those that end first.
    """
    total = selfplay.records_per_step * selfplay.tasks_per_record * selfplay.solutions_per_task
    chosen: set[Place] = set()
    for draw in range(min(total, reviews)):
        solution_in_step = permuted_index(draw, total, (seed, step))
        task_in_step, solution = divmod(solution_in_step, selfplay.solutions_per_task)
        document, task = divmod(task_in_step, selfplay.tasks_per_record)
        chosen.add((document, task, solution))
    return chosen
