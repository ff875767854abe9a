"""What one step generates and trains, and what one evaluation generates.

Every task counts as valid and every solution as reviewed, and outputs take `plan.response_share` of their limit.
"""

import math
from dataclasses import dataclass

from megatron_alive.config.benchmarks import BENCHMARK_SIZES, HELD_OUT, chosen_benchmarks, samples_for
from megatron_alive.config.phases import main_terms
from megatron_alive.config.schema import Config
from megatron_alive.selfplay.lengths import longest_sequences, rough_template_tokens

# The constructors that generate on the run's own servers.
SERVED_CONSTRUCTORS = ("policy", "frozen", "decoupled")
QUESTION_TOKENS = 256  # a guess at the prompt of a benchmark's question


@dataclass(frozen=True)
class Tokens:
    """One step's token counts."""

    generations: int
    sampled: int
    trained: int
    trained_unshared: int  # if every sample had its own copy of a shared prefix


@dataclass(frozen=True)
class Turn:
    """One role's generations for one record of the corpus. Each role waits for the one before it."""

    role: str
    prefixes: int  # how many different beginnings the prompts have
    prefix_tokens: int
    outputs: int
    own_prompt_tokens: int  # what each prompt adds to its prefix
    mean_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    records: int  # in a step
    turns: tuple[Turn, ...]
    tokens: Tokens
    query_tokens: int  # the prefix that a task's samples share
    solution_tokens: int
    longest_sequence: int


def step_workload(config: Config) -> Workload:
    """Returns the work of a step after any warm-up."""
    selfplay, prompts = config.selfplay, config.prompts
    template_tokens = rough_template_tokens(prompts)
    document = config.data.max_tokens + template_tokens["constructor"]
    query = config.data.max_tokens + template_tokens["solver"]
    tasks = selfplay.tasks_per_record
    solutions = tasks * selfplay.solutions_per_task

    def turn(role: str, prefixes: int, prefix_tokens: int, outputs: int, own_prompt_tokens: int = 0) -> Turn:
        limit = prompts.responder(role).max_tokens
        mean = max(1, round(limit * config.plan.response_share))
        return Turn(role, prefixes, prefix_tokens, outputs, own_prompt_tokens, mean, limit)

    construct = turn("constructor", 1, document, tasks)
    solve = turn("solver", tasks, query, solutions if selfplay.solver == "policy" else tasks)
    review = turn("reviewer", tasks, query, solutions, own_prompt_tokens=solve.mean_tokens)
    turns = []
    if selfplay.solver == "policy" and not config.run.replay:
        if selfplay.constructor in SERVED_CONSTRUCTORS:
            turns.append(construct)
        if selfplay.task == "problem":
            turns.append(turn("solver", tasks, query, tasks * selfplay.votes))
        turns.append(solve)
        if selfplay.reviewer == "policy":
            turns.append(review)

    records = selfplay.records_per_step
    trained, trained_unshared = _trained_tokens(
        main_terms(config), construct, solve, review, prompts.fcp.feedback_first
    )
    tokens = Tokens(
        generations=records * sum(turn.outputs for turn in turns),
        sampled=records * sum(turn.outputs * turn.mean_tokens for turn in turns),
        trained=records * trained,
        trained_unshared=records * trained_unshared,
    )
    longest = max(longest_sequences(prompts, config.data.max_tokens, template_tokens).values())
    return Workload(records, tuple(turns), tokens, query, solve.mean_tokens, longest)


def evaluations(config: Config, steps: int) -> int:
    """Returns how often a run of so many steps is scored."""
    if not evaluation_turns(config):
        return 0
    return 1 + (math.ceil(steps / config.eval.every) if config.eval.every else 1)


def evaluation_turns(config: Config) -> list[Turn]:
    """Returns the generations of one evaluation. A user's own benchmark counts only with `eval.limit`."""
    settings = config.eval

    def turn(name: str, questions: int, prompt_tokens: int, limit: int) -> Turn:
        mean = max(1, round(limit * config.plan.response_share))
        return Turn("solver", questions, prompt_tokens, questions * samples_for(settings, name), 0, mean, limit)

    turns = []
    if config.holds_out:
        masks = settings.heldout_documents * (settings.masks_per_document if config.selfplay.cuts_documents else 1)
        query = config.data.max_tokens + rough_template_tokens(config.prompts)["solver"]
        turns.append(turn(HELD_OUT, masks, query, config.prompts.solver.max_tokens))
    for name in [] if config.run.replay else chosen_benchmarks(settings):
        size = BENCHMARK_SIZES.get(name, settings.limit)
        if questions := min(size, settings.limit or size):
            turns.append(turn(name, questions, QUESTION_TOKENS, settings.max_tokens))
    return turns


def _trained_tokens(
    terms: frozenset[str], construct: Turn, solve: Turn, review: Turn, feedback_first: bool
) -> tuple[int, int]:
    """Returns the tokens that one record gives to train on, with shared prefixes and without."""
    shared = unshared = 0
    if "constructor" in terms:
        shared += construct.prefix_tokens + construct.outputs * construct.mean_tokens
        unshared += construct.outputs * (construct.prefix_tokens + construct.mean_tokens)
    # What follows the query in each term's sample of a solution. FCP and distillation hold its critique too.
    with_critique = solve.mean_tokens + review.mean_tokens
    lengths = dict.fromkeys(("solver", "sft", "sdpo"), solve.mean_tokens)
    lengths |= dict.fromkeys(("fcp", "distill"), with_critique)
    trained_lengths = [length for term, length in lengths.items() if term in terms]
    if "fcp" in terms and feedback_first:  # Its query follows the critique, so it is not shared.
        shared += solve.outputs * solve.prefix_tokens
    if trained_lengths:
        shared += solve.prefixes * solve.prefix_tokens + solve.outputs * sum(trained_lengths)
        unshared += solve.outputs * sum(solve.prefix_tokens + length for length in trained_lengths)
    return shared, unshared
