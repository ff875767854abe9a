"""Chooses the constructor, the solver and the reviewer that a config asks for at a step."""

from dataclasses import dataclass

from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.seeds import permuted_index
from megatron_alive.config.phases import Phase, warmup_steps
from megatron_alive.config.schema import Config, SelfPlayConfig
from megatron_alive.rollout.endpoint import Ask
from megatron_alive.selfplay import constructors, reviewers, solvers
from megatron_alive.selfplay.matchers import built_in, load_matcher
from megatron_alive.selfplay.own_rewards import OwnRewards
from megatron_alive.selfplay.play import Roles
from megatron_alive.selfplay.problems import ProblemWriter, of_kept_problems
from megatron_alive.selfplay.reviewing import Gate
from megatron_alive.selfplay.sampler import Place, Sampler

# The constructors that are models. A program's spans are its author's choice, repeats and all.
MODELS = ("policy", "frozen", "decoupled", "external")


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
    selfplay = config.selfplay
    matcher = load_matcher(selfplay.matcher)
    constructor, solver = _choose_constructor(config, models), _choose_solver(selfplay, phase, models.policy)
    reviewer = _choose_reviewer(config, phase, models, teacher)
    limits = config.prompts.solver.max_tokens, config.prompts.constructor.max_tokens
    own_rewards = OwnRewards(selfplay.solver_reward, selfplay.constructor_reward, *limits)
    return Roles(
        constructor,
        solver,
        reviewer,
        matcher,
        own_rewards,
        gives_hints="sdpo" in phase.terms,
        gate=_choose_gate(config, phase, trust, own_rewards),
        replaces_repeats=selfplay.replace_repeats and selfplay.task == "span" and selfplay.constructor in MODELS,
    )


def _choose_gate(config: Config, phase: Phase, trust: float, own_rewards: OwnRewards) -> Gate:
    if config.selfplay.reviews == "all" or phase.reviewer == "none" or phase.step <= warmup_steps(config):
        return Gate()
    # Distillation, SDPO's hints and a user's own reward take a review for what it is, whether or not it counts.
    return Gate(trust, reviews_all=bool(phase.terms & {"distill", "sdpo"}) or own_rewards.has_solver_reward)


def _choose_solver(selfplay: SelfPlayConfig, phase: Phase, policy: Sampler) -> solvers.Solver:
    if selfplay.solver == "given":
        return solvers.given(policy.prompts)
    if selfplay.task == "span":
        return solvers.sampled(policy)
    if phase.terms == {"constructor"}:  # Its reward needs only the votes.
        return solvers.nobody
    return of_kept_problems(solvers.sampled(policy))


def _choose_constructor(config: Config, models: RoleModels) -> constructors.Constructor:
    selfplay = config.selfplay
    name = selfplay.constructor
    if selfplay.task == "problem":
        writer = models.policy if name == "policy" else models.second_model
        matches = load_matcher(selfplay.matcher) or built_in(selfplay.matcher, selfplay.keeps_case(is_code=False))
        return ProblemWriter(writer, name, models.policy, selfplay.votes, selfplay.agreement, matches)
    if name == "policy":
        return constructors.sampled(models.policy, author=name)
    if name in ("frozen", "decoupled"):
        return constructors.sampled(models.second_model, author=name)
    if name == "external":
        prompt = config.prompts.constructor
        return constructors.external(models.external, prompt.template, prompt.pattern)
    if name == "random":
        return constructors.programmed(constructors.random_span(config.selfplay.random_words))
    if name == "questions":
        return constructors.fixed_question(config.prompts.question)
    return constructors.programmed(load_plugin(name))


def _choose_reviewer(
    config: Config, phase: Phase, models: RoleModels, teacher: reviewers.Reviewer | None
) -> reviewers.Reviewer:
    policy = reviewers.sampled(models.policy)
    if phase.reviewer == "none":
        return reviewers.nobody
    if phase.reviewer == "policy":
        return policy

    teacher = teacher or reviewers.teacher(models.teacher, config.teacher_template, models.policy.prompts)
    if not config.teacher.reviews_per_step:
        return teacher
    chosen = _draw_for_teacher(config.selfplay, config.teacher.reviews_per_step, config.run.seed, phase.step)
    # Where only distillation trains, the policy's own reviews of the rest would go unused.
    others = reviewers.nobody if phase.terms == {"distill"} else policy
    return reviewers.rationed(chosen, teacher, others)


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
