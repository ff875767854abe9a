"""Opens a benchmark as the settings describe it, whether it is built in or the user's own."""

import asyncio
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_alive.config.benchmarks import chosen_benchmarks, custom_settings, is_own
from megatron_alive.config.schema import EvalConfig
from megatron_alive.evaluation.eval_set import EvalSet, Question, benchmark_eval_set, limited, read_questions
from megatron_alive.evaluation.judges import MIXED, Judge, judge_identity, load_judge, usual_judge, with_pattern
from megatron_alive.evaluation.own_file import read_own_file
from megatron_alive.evaluation.prompting import QuestionPrompts, usual_template
from megatron_alive.selfplay.prompts import Prompts


@dataclass(frozen=True)
class OpenBenchmark:
    """Holds a benchmark's questions and how they are asked and judged, for any model."""

    name: str
    questions: list[Question]
    judge: Judge
    template: str
    is_users_prompt: bool
    protocol: dict[str, Any]  # what sets it apart from a built-in benchmark as that comes
    settings: EvalConfig

    def eval_set(self, prompts: Prompts) -> EvalSet:
        feedback, max_tokens = self.settings.feedback, self.settings.max_tokens
        asking = QuestionPrompts(prompts, self.template, self.is_users_prompt, feedback)
        eval_set = benchmark_eval_set(self.name, self.questions, prompts, max_tokens, self.judge, asking)
        protocol = dict(self.protocol)
        if "prompt" in protocol:
            protocol["prompt"] = f"{'chat' if prompts.chat else 'plain'}: {self.template!r}"
        if feedback:
            protocol["feedback"] = feedback
        return replace(eval_set, protocol=protocol).sampled_as(self.settings)


def open_benchmark(name: str, settings: EvalConfig) -> OpenBenchmark:
    """Reads one of the chosen benchmarks. A user's judge is tried on the first reference, so that it fails early."""
    path, custom = chosen_benchmarks(settings)[name], custom_settings(settings, name)
    protocol: dict[str, Any] = {}
    judge_name, has_turns, is_mixed = custom.judge, False, False
    if is_own(name):
        own = read_own_file(name, path, custom)
        questions, has_turns = limited(own.questions, settings.limit, name), own.has_turns
        judge_name, is_mixed = ", ".join(own.judges), len(own.judges) > 1
        protocol |= {kind: column for kind, column in asdict(own.columns).items() if column}
    else:
        questions = read_questions(name, path, settings.limit)

    if judge_name == "auto":
        judge = usual_judge(name)
    else:
        judge = MIXED if is_mixed else load_judge(judge_name)
        protocol["judge"] = judge_identity(judge_name)
    if ":" in judge_name:
        reference = questions[0].references[0]
        asyncio.run(judge.matches(reference, reference))
    if custom.pattern:
        judge = with_pattern(judge, custom.pattern)
        protocol["pattern"] = custom.pattern

    wanted = judge.wanted if is_own(name) else usual_judge(name).wanted
    template = custom.prompt or ("{question}" if has_turns else usual_template(wanted))
    if custom.prompt or is_own(name):
        protocol["prompt"] = template
    return OpenBenchmark(name, questions, judge, template, bool(custom.prompt), protocol, settings)
