"""Fixed masks in documents that training never sees. Unlike the constructor's tasks, they do not move."""

import asyncio
from dataclasses import dataclass

import numpy as np

from megatron_alive.base.errors import UserError
from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.seeds import derive_seed
from megatron_alive.config.benchmarks import HELD_OUT
from megatron_alive.config.schema import Config
from megatron_alive.corpus.stream import Corpus
from megatron_alive.evaluation.eval_set import EvalSet, Question
from megatron_alive.evaluation.judges import judge_identity
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay import constructors
from megatron_alive.selfplay.masking import Masked, Masker
from megatron_alive.selfplay.matchers import built_in, load_matcher
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.thinking import strip_thinking

# Some spans make no task, or repeat another, so this many are tried for each that is wanted.
TRIES = 4


@dataclass(frozen=True)
class FixedTask:
    masked: Masked
    document: int  # its number among the held-out ones, or that of the first one that shares its passage
    keeps_case: bool
    is_maths: bool


def heldout_eval_set(config: Config, corpus: Corpus, prompts: Prompts) -> EvalSet:
    """Chooses the masks, and builds their eval set for one model."""
    return masks_eval_set(config, choose_masks(config, corpus), prompts)


def choose_masks(config: Config, corpus: Corpus) -> list[FixedTask]:
    """Returns the masks, which depend on the corpus and on the `eval` settings, and not on the run's seed."""
    tasks = asyncio.run(_fixed_tasks(config, corpus))
    if not tasks:
        raise UserError("The held-out documents gave no valid mask. Check eval.masks_by, or hold out more.")
    return tasks


def masks_eval_set(config: Config, tasks: list[FixedTask], prompts: Prompts) -> EvalSet:
    """Builds an eval set that uses the solver's own prompt and matcher."""
    solver = prompts.config.solver
    matcher = load_matcher(config.selfplay.matcher)

    def judge(answer: str, question: Question) -> object:
        (target,) = question.references
        matches = matcher or built_in(config.selfplay.matcher, question.keeps_case, question.is_maths, question.text)
        return matches(answer, target)

    def read(output: str, _cut_off: bool) -> str | None:
        reply = prompts.reply("solver", output)
        return read_last(solver.pattern, strip_thinking(reply, prompts.starts_in_thought("solver")))

    def prompt(task: FixedTask) -> Ids:
        name, fields = prompts.solving(task.masked.fields, config.eval.feedback)
        return np.array(prompts.build(name, **fields), np.int32)

    questions = [
        Question(number, task.masked.query, (task.masked.target,), task.document, task.keeps_case, task.is_maths)
        for number, task in enumerate(tasks)
    ]
    is_exact = config.selfplay.matcher == "auto" and not any(task.is_maths for task in tasks)
    return EvalSet(
        name=HELD_OUT,
        questions=questions,
        prompts=list(map(prompt, tasks)),
        max_tokens=solver.max_tokens,
        stop=() if prompts.chat else solver.stop,
        read=read,
        judge=judge,
        protocol={
            "judge": "exact" if is_exact else judge_identity(config.selfplay.matcher),
            "case_sensitive": any(task.keeps_case for task in tasks),
            "pattern": solver.pattern,
            "stop": [] if prompts.chat else list(solver.stop),
            "prompt": f"{'chat' if prompts.chat else 'plain'}: the solver's",
            "max_tokens": solver.max_tokens,
            **({"feedback": config.eval.feedback} if config.eval.feedback else {}),
        },
    ).sampled_as(config.eval)


def _choose_constructor(config: Config) -> constructors.Constructor:
    if not config.selfplay.cuts_documents:
        return constructors.fixed_question(config.prompts.question)
    if config.eval.masks_by == "random":
        return constructors.programmed(constructors.random_span(config.eval.mask_words))
    return constructors.programmed(load_plugin(config.eval.masks_by))


async def _fixed_tasks(config: Config, corpus: Corpus) -> list[FixedTask]:
    """Returns up to `eval.masks_per_document` different tasks for each held-out document."""
    selfplay = config.selfplay
    wanted = config.eval.masks_per_document
    construct = _choose_constructor(config)
    tasks = []
    for number, pieces in enumerate(corpus.held_out):
        chunks = [chunk for piece in pieces for chunk in corpus.chunks(piece)]
        queries: set[str] = set()
        for attempt in range(TRIES * wanted):
            chunk = chunks[derive_seed(HELD_OUT, number, attempt) % len(chunks)]
            keeps_case = selfplay.keeps_case(chunk.is_code)
            masker = Masker(chunk.text, selfplay.mask, selfplay.max_masked_share, keeps_case)
            (construction,) = construct(chunk, masker, [(number, attempt)])
            _, masked = await construction
            if isinstance(masked, Masked) and masked.query not in queries and len(queries) < wanted:
                queries.add(masked.query)
                tasks.append(FixedTask(masked, corpus.held_out_firsts[number], keeps_case, chunk.is_maths))
    return tasks
