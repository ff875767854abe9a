"""The model's review of its own answers, with model-written outputs in place of a server's."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_alive import load_config
from megatron_alive.base.stop import Stop
from megatron_alive.evaluation.evaluator import Evaluator
from megatron_alive.evaluation.heldout import FixedTask, masks_eval_set
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.evaluation.results import results, summarise, table
from megatron_alive.rollout.request import Completion
from megatron_alive.selfplay.masking import Masked
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.models import save_tokenizer

TARGET = "7654"
# Each question's first and second answer. `same` stands for the target, which must then come from no prompt.
ANSWERS = [("1", "same"), ("2", "3"), ("4", "5"), ("same", "6"), ("same", "same")]


@pytest.fixture(params=["benchmark", "masks"])
def answered(request, tmp_path):
    def answer(*settings, context=None):
        rows = [{"question": f"Riddle {number}?", "answer": TARGET} for number in range(len(ANSWERS))]
        (tmp_path / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = "eval.benchmarks=[own]", f"eval.data={{own: {tmp_path / 'own.jsonl'}}}"
        limits = "eval.max_tokens=60", "prompts.solver.max_tokens=60", "prompts.reviewer.max_tokens=20"
        config = load_config("model.path=m", *own, *limits, *settings)
        tokenizer = Tokenizer(save_tokenizer(tmp_path / "tokenizer"))
        prompts, asked = Prompts(config.prompts, tokenizer), []
        if request.param == "benchmark":
            eval_set = open_benchmark("own", config.eval).eval_set(prompts)
        else:
            tasks = [FixedTask(Masked(row["question"], TARGET, "_"), n, False, False) for n, row in enumerate(rows)]
            eval_set = masks_eval_set(tasks, prompts, "exact", config.eval)

        async def generate(request):
            asked.append(prompt := tokenizer.decode(request.prompt_ids.tolist()))
            number = int(re.search(r"Riddle (\d)", prompt)[1])
            value = ANSWERS[number]["It got this review" in prompt].replace("same", TARGET)
            text = f"Doubt {number}." if "<task>" in prompt else f"\\boxed{{{value}}} <answer>{value}</answer>"
            return Completion(np.array(tokenizer.encode(text), np.int32), np.zeros(0, np.float32), False)

        async def room():
            return context(eval_set) if context else eval_set.context

        @asynccontextmanager
        async def client(*_):
            yield SimpleNamespace(generate=generate, context=room)

        evaluator = Evaluator(4, tokenizer, SimpleNamespace(urls=["one"], client=client), Stop())
        answers = asyncio.run(evaluator.answer_all(eval_set, tmp_path / f"answers-{len(settings)}.jsonl"))
        return SimpleNamespace(answers=answers, asked=asked, eval_set=eval_set)

    return answer


def test_it_counts_the_answers_that_a_review_without_the_reference_fixes_and_breaks(answered):
    run = answered("eval.self_correction=true")
    summary = summarise(run.answers)
    rates = summary["self_correction"]
    assert summary["accuracy"] == 2 / 5
    assert (rates["wrong"], rates["fixed"], rates["right"], rates["broken"]) == (3, 1 / 3, 2, 1 / 2)
    assert rates["change"]["low"] < rates["change"]["mean"] == 0 < rates["change"]["high"]
    assert "fixes 1 of 3, breaks 1 of 2" in table(results({"model": {"own": run.answers}}))

    _, review, second = (prompt for prompt in run.asked if "Riddle 1?" in prompt)
    assert "<answer>2</answer>" in review and "<answer>2</answer>" in second and "Doubt 1." in second
    assert not any(TARGET in prompt for prompt in run.asked if re.search("Riddle [012]", prompt))


def test_it_changes_no_first_answer_and_is_part_of_the_protocol(answered):
    plain, correcting = answered(), answered("eval.self_correction=true")
    assert [own | {"second": None} for own in plain.answers] == [own | {"second": None} for own in correcting.answers]
    assert len(correcting.asked) == 3 * len(plain.asked) and "self_correction" not in summarise(plain.answers)
    assert correcting.eval_set.protocol.keys() - plain.eval_set.protocol.keys() == {"self_correction"}


def test_a_hint_may_place_the_question_itself(answered):
    run = answered("eval.self_correction=true", "prompts.retry_hint='It got this review: {critique} Now {query}{mask}'")
    *_, second = (prompt for prompt in run.asked if "Riddle 1?" in prompt)
    assert "Doubt 1. Now Riddle 1?" in second and second.count("Riddle 1?") == 1


def test_an_answer_whose_review_has_no_room_counts_as_neither(answered):
    run = answered("eval.self_correction=true", context=lambda eval_set: len(eval_set.prompts[0]) + 60)
    summary = summarise(run.answers)
    assert summary["accuracy"] == 2 / 5
    assert summary["self_correction"] == {"wrong": 0, "fixed": None, "right": 0, "broken": None, "change": None}
