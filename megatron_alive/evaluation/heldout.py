"""Fixed masks in documents that training never sees. Unlike the constructor's tasks, they do not move."""

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from functools import partial

from megatron_alive.base.errors import UserError
from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.seeds import derive_seed
from megatron_alive.config.benchmarks import HELD_OUT
from megatron_alive.config.schema import Config, EvalConfig, SelfPlayConfig
from megatron_alive.corpus.stream import Corpus
from megatron_alive.evaluation.eval_set import EvalSet, Question
from megatron_alive.evaluation.judges import judge_identity
from megatron_alive.evaluation.self_correction import Asking, with_self_correction
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay import constructors
from megatron_alive.selfplay.coding import Coding, read_program
from megatron_alive.selfplay.masking import Masked, Masker
from megatron_alive.selfplay.matchers import built_in, load_matcher
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import as_message

# Some spans make no task, or repeat another, so this many are tried for each that is wanted.
TRIES = 4


@dataclass(frozen=True)
class FixedTask:
    masked: Masked
    document: int  # its number among the held-out ones, or that of the first one that shares its passage
    keeps_case: bool
    is_maths: bool


def choose_masks(config: Config, corpus: Corpus) -> list[FixedTask]:
    """Returns the masks, which depend on the corpus and on the `eval` settings, and not on the run's seed."""
    selfplay, wanted = config.selfplay, config.eval.masks_per_document
    if not selfplay.cuts_documents:
        construct = constructors.fixed_question(config.prompts.question, selfplay.runs_tests)
    elif config.eval.masks_by == "random":
        construct = constructors.programmed(constructors.random_span(config.eval.mask_words))
    else:
        construct = constructors.programmed(load_plugin(config.eval.masks_by))
    tasks = asyncio.run(_fixed_tasks(corpus, construct, selfplay, wanted))
    if not tasks:
        raise UserError("The held-out documents gave no valid mask. Check eval.masks_by, or hold out more.")
    return tasks


def masks_eval_set(tasks: list[FixedTask], prompts: Prompts, matcher: str, settings: EvalConfig) -> EvalSet:
    """Builds an eval set that uses the solver's own prompt and matcher."""
    solver = prompts.config.solver
    own_matcher = load_matcher(matcher)

    def judge(answer: str, question: Question) -> Awaitable[bool]:
        task = tasks[question.id]
        if isinstance(task.masked, Coding):
            return task.masked.is_passed_by(answer)
        matches = own_matcher or built_in(matcher, task.keeps_case, task.is_maths, task.masked.query)
        return matches(answer, task.masked.target)

    def prompts_of(task: FixedTask) -> Prompts:
        return prompts.for_programs if isinstance(task.masked, Coding) else prompts

    def prompt(task: FixedTask) -> Ids:
        name, fields = prompts_of(task).solving(task.masked.fields, settings.feedback)
        return prompts_of(task).build(name, **fields)

    def message(question: Question) -> str:
        task = tasks[question.id]
        return as_message(prompts_of(task).config.solver.template, task.masked.fields, guarded=False)

    def again(question: Question, hint: Mapping[str, str]) -> Ids:
        task = tasks[question.id]
        return prompts_of(task).build("retry_hint", **task.masked.fields, **hint)

    questions = [Question(n, task.masked.query, (task.masked.target,), task.document) for n, task in enumerate(tasks)]
    is_exact = matcher == "auto" and not any(task.is_maths for task in tasks)
    readers = {number: read_program for number, task in enumerate(tasks) if isinstance(task.masked, Coding)}
    stop = () if prompts.chat else solver.stop + (prompts.for_programs.config.solver.stop if readers else ())
    eval_set = EvalSet(
        name=HELD_OUT,
        questions=questions,
        prompts=list(map(prompt, tasks)),
        max_tokens=solver.max_tokens,
        stop=stop,
        decode=partial(prompts.read, "solver"),
        read=lambda reply, _cut_off: read_last(solver.pattern, reply),
        judge=judge,
        readers=readers,
        protocol={
            "judge": "exact" if is_exact else judge_identity(matcher),
            "case_sensitive": any(task.keeps_case for task in tasks),
            "pattern": solver.pattern,
            "stop": list(stop),
            "prompt": f"{'chat' if prompts.chat else 'plain'}: the solver's",
            "max_tokens": solver.max_tokens,
            **({"judged by tests": len(readers)} if readers else {}),
        },
    ).asked_as(settings)
    return with_self_correction(eval_set, prompts, Asking(message, again)) if settings.self_correction else eval_set


async def _fixed_tasks(
    corpus: Corpus, construct: constructors.Constructor, selfplay: SelfPlayConfig, wanted: int
) -> list[FixedTask]:
    """Returns up to `wanted` different tasks for each held-out document."""
    tasks = []
    for number, pieces in enumerate(corpus.held_out):
        chunks = [chunk for piece in pieces for chunk in corpus.chunks(piece)]
        queries: set[str] = set()
        for attempt in range(TRIES * wanted if selfplay.cuts_documents else 1):
            chunk = chunks[derive_seed(HELD_OUT, number, attempt) % len(chunks)]
            keeps_case = selfplay.keeps_case(chunk.is_code)
            masker = Masker(chunk.text, selfplay.mask, selfplay.max_masked_share, keeps_case)
            (construction,) = construct(chunk, masker, [(number, attempt)])
            _, masked = await construction
            if isinstance(masked, Masked) and masked.query not in queries and len(queries) < wanted:
                queries.add(masked.query)
                tasks.append(FixedTask(masked, corpus.held_out_firsts[number], keeps_case, chunk.is_maths))
    return tasks
