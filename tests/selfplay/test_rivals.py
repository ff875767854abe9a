"""The rivals' recipes on scripted outputs, with rewards worked out by hand."""

import asyncio
import re
from itertools import cycle

import pytest

from megatron_alive import Document, UserError, load_config
from megatron_alive.config.variants import resolve
from megatron_alive.launch.smoke.steps import rehearsals
from megatron_alive.rewards import math_verify
from megatron_alive.selfplay.problems import majority

# Each problem with the five answers that it gets, again and again. The first two are worded alike.
PROBLEMS = {
    "What is the sum of all the whole numbers from one to three?": ["6", "6", "6.0", "7", None],
    "What is the sum of all the whole numbers from one to four?": ["10"] * 5,
    "Name an odd prime.": ["3", "5", "7", "11", "13"],
    None: [],
}
SIZES = "selfplay.tasks_per_document=2", "selfplay.solutions_per_task=5", "selfplay.votes=5"


@pytest.fixture
def r_zero(scripted):
    def play(step):
        written, answers = iter(PROBLEMS), {problem: cycle(own) for problem, own in PROBLEMS.items() if problem}

        def script(prompt):
            if "Invent a new" in prompt:
                return f"<question>{problem}</question>" if (problem := next(written)) else "I cannot."
            answer = next(next(own for problem, own in answers.items() if problem in prompt))
            return f"<answer>{answer}</answer>" if answer else "Hm."

        return scripted(script, "r-zero", *SIZES, documents=[Document("")] * 2, step=step)

    return play


def by_problem(tasks):
    by_text = {task["query"] and task["query"].partition("\n")[0]: task for task in tasks}
    return [by_text[problem] for problem in PROBLEMS]


def test_the_challenger_earns_its_uncertainty_less_its_clusters_share(r_zero):
    played = r_zero(step=5)
    tasks = by_problem(played.tasks)
    assert [task.get("agreement") for task in tasks] == [0.6, 1, 0.2, None]
    assert [task["reward"] for task in tasks] == pytest.approx([0.4 - 2 / 4, 0 - 2 / 4, 0.2 - 1 / 4, -1 - 1 / 4])
    assert [sample.term for sample in played.samples] == ["constructor"] * 4
    assert len(played.requests) == 4 + 3 * 5
    outputs = [task["text"] for task in tasks] + [
        f"<answer>{answer}</answer>" if answer else "Hm." for own in PROBLEMS.values() for answer in own
    ]
    assert played.metrics["tokens/generated"] == sum(map(len, outputs))


def test_the_solver_trains_on_fresh_solutions_of_the_problems_within_the_band(r_zero):
    played = r_zero(step=6)
    kept, too_easy, too_doubtful, _ = by_problem(played.tasks)
    assert float(kept["target"]) == 6 and too_easy["solutions"] == too_doubtful["solutions"] == []
    assert sorted(solution["reward"] for solution in kept["solutions"]) == pytest.approx([0, 0.1, 1, 1, 1])
    assert [sample.term for sample in played.samples] == ["solver"] * 5
    assert played.metrics["rate/usable"] == 1 / 4
    assert len({request.seed for request in played.requests}) == len(played.requests) == 4 + 3 * 5 + 5


def test_the_models_take_turns():
    config = load_config("model.path=m", "r-zero")
    expected = [{"constructor"}] * 5 + [{"solver"}] * 15
    assert [resolve(config).phases.at(step).terms for step in range(1, 41)] == expected * 2
    assert [resolve(rehearsals(config)[0]).phases.at(step).terms for step in (1, 2)] == [{"constructor"}, {"solver"}]


def test_votes_are_grouped_by_the_runs_matcher():
    assert asyncio.run(majority(["2", "0.5", None, r"\frac{1}{2}"], math_verify)) == ("0.5", 2)
    assert asyncio.run(majority([None, None], math_verify)) == ("", 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["selfplay.task=problem"], "there is no document"),
        (["r-zero", "selfplay.constructor=random"], "needs selfplay.constructor to be policy"),
        (["r-zero", "selfplay.agreement=[0.8, 0.3]"], "no number of the 10 votes"),
        (["grpo", "objective.turns=[1, 1]"], "does not train both"),
        (["prompts.critique_hint=Try again."], "must use {critique}"),
    ],
)
def test_mistakes_are_named(settings, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        load_config("model.path=m", *settings)


def test_pretrainzero_refuses_a_span_of_eight_occurrences_and_drops_flat_groups(scripted):
    document = Document("Of these, " + "a " * 8 + "b " * 7 + "and then some others, one is the last, as is usual.")
    spans, answers = iter(["a", "b", "last"]), cycle(["b", "c"])

    def script(prompt):
        return f"<answer>{next(answers)}</answer>" if "<passage>" in prompt else f"<span>{next(spans)}</span>"

    sizes = "selfplay.tasks_per_document=3", "selfplay.solutions_per_task=4"
    played = scripted(script, "pretrainzero", *sizes, documents=[document])
    assert [task["invalid"] for task in played.tasks].count("frequent") == 1
    solved = [task for task in played.tasks if any(own["match"] for own in task["solutions"])]
    assert [task["target"] for task in solved] == ["b"]
    assert [sample.term for sample in played.samples].count("solver") == 4


QUESTIONS = [Document("q", question=f"What is {n} + {n}?", answer=str(2 * n)) for n in (1, 2)]


def answering(*answers):
    left = {question.question: iter(answers) for question in QUESTIONS}

    def script(prompt):
        if "<attempt>" in prompt:
            return "" if "<answer>9</answer>" in prompt else "Add them.\n<score>0.5</score>"
        return f"<think>Hm.</think>So <answer>{next(next(own for q, own in left.items() if q in prompt))}</answer>"

    return script


def test_sdpos_hint_is_another_right_solution_or_else_the_critique(scripted):
    played = scripted(answering(2, 3, 9), "sdpo-judge", "selfplay.solutions_per_task=3", documents=QUESTIONS)
    hints = {}
    for sample in played.samples:
        assert sample.term == "sdpo" and sample.advantage is None and sample.sampler_logprobs is not None
        message, ending = played.text(sample.prompt_ids).split("</answer>.")
        hint = played.text(sample.hinted_prompt_ids).removeprefix(f"{message}</answer>.").removesuffix(ending)
        hints[sample.document, played.text(sample.response_ids)[-10]] = hint
    solution = "\n\nThis solution is right:\nSo <answer>2</answer>\n\nNow give your own."
    critique = "\n\nAn earlier attempt got this review:\nAdd them.\n\nNow give a right solution."
    # The second question's 9 has neither, and so is left out.
    expected = {(0, "2"): critique, (0, "3"): solution, (0, "9"): solution, (1, "2"): critique, (1, "3"): critique}
    assert hints == expected


def test_bootstrapping_samples_under_praise_and_trains_under_the_critique(scripted):
    played = scripted(answering(2, 3), "fcp-bootstrap", "selfplay.solutions_per_task=2", documents=QUESTIONS[:1])
    praise = load_config("model.path=m", "fcp-bootstrap").selfplay.feedback
    sampled_under = played.text(played.requests[0].prompt_ids)
    assert f"<EF>{praise}</EF>\n<passage>\nWhat is 1 + 1?" in sampled_under
    assert [sample.term for sample in played.samples] == ["fcp"] * 2
    assert {played.text(sample.prompt_ids) for sample in played.samples} == {sampled_under.replace(praise, "Add them.")}
