"""Second attempts and the reviewer's own term, on model-written scripts with values worked out by hand."""

import re
from itertools import cycle

import pytest

from megatron_alive import Document, UserError, load_config

QUESTIONS = [Document("q", question=f"What is {n} + {n}?", answer=str(2 * n)) for n in (11, 12)]
ADVICE = "You multiplied. Add them: that makes {target}.\n<score>0</score>"
GATED = "no-constructor", "selfplay.reviews=trusted"
SETTINGS = *GATED, "objective.terms=[solver]", "selfplay.second_attempts=4", "selfplay.solutions_per_task=4"


def pupil(first, again, review=lambda _solution, target: ADVICE.format(target=target)):
    """Each question gets the `first` answers in turn. `again` takes the prompt of a second attempt."""
    left = {document.question: cycle(first) for document in QUESTIONS}

    def script(prompt):
        if "It got this review" in prompt:
            return again(prompt)
        if "<target>" in prompt:
            return review(*(re.search(rf"<{tag}>\n(.*)", prompt)[1] for tag in ("attempt", "target")))
        return f"So <answer>{next(next(own for question, own in left.items() if question in prompt))}</answer>"

    return script


def adding(prompt):
    return f"Adding gives <answer>{22 if '11 + 11' in prompt else 24}</answer>"


def of_term(played, term):
    return [sample for sample in played.samples if sample.term == term]


def test_a_task_that_nothing_solved_teaches_its_plain_prompt_through_second_attempts(scripted):
    played = scripted(pupil([1, 1, 2, 3], adding), *SETTINGS, "selfplay.second_attempts=2", documents=QUESTIONS[:1])
    (task,) = played.tasks
    assert [own["answer"] for own in task["solutions"] if "retry" in own] == ["1", "2"]
    assert len({request.seed for request in played.requests}) == len(played.requests) == 4 + 2 + 2

    hinted = [played.text(request.prompt_ids) for request in played.requests[-2:]]
    assert all("Add them: that makes [MASK]." in prompt and "22" not in prompt for prompt in hinted)
    assert sorted(re.search("<attempt>\n(.*)", prompt)[1] for prompt in hinted) == [
        f"So <answer>{answer}</answer>" for answer in (1, 2)
    ]
    plain = of_term(played, "solver")[0].prompt_ids.tolist()
    for sample in of_term(played, "retry"):
        assert sample.prompt_ids.tolist() == plain
        assert played.text(sample.response_ids) == "Adding gives <answer>22</answer>"
        # One match among five has the mean 0.2 and the deviation √0.2. Two of the four solutions were tried again.
        assert (sample.advantage, sample.weight) == pytest.approx((0.8 / 0.2**0.5, 2 / 4), rel=1e-5)
        assert not sample.measures_gap and len(sample.sampler_logprobs) == len(sample.response_ids)
    assert (played.metrics["retry/count"], played.metrics["retry/accuracy"]) == (2, 1)
    first, review = len("So <answer>1</answer>"), len(ADVICE.format(target=22))
    assert played.metrics["tokens/generated"] == 4 * first + 2 * review + 2 * len(adding("11 + 11"))


@pytest.mark.parametrize(
    ("second", "advantage"),
    [
        ("Adding gives <answer>22</answer>", 1 - 2 / 5),
        ("Adding gives <answer>23</answer>", 0),
        ("As the Review says, <answer>22</answer>", 0),
        ("<think>My earlier attempt multiplied.</think><answer>22</answer>", 0),
        ("<answer>22</answer> and so…", 0),
    ],
)
def test_only_a_whole_match_that_stands_alone_teaches(scripted, second, advantage):
    settings = *SETTINGS, "objective.divide_by_deviation=false"
    played = scripted(pupil([22, 1, 1, 1], lambda _: second), *settings, documents=QUESTIONS[:1])
    assert [sample.advantage for sample in of_term(played, "retry")] == [pytest.approx(advantage)]
    assert played.metrics["retry/without_critique"] == pytest.approx(1 / 3)


def test_a_word_that_the_query_has_is_no_citation(scripted):
    document = Document("q", question="What is 11 + 11? Count both reviews.", answer="22")
    played = scripted(pupil([1], lambda _: "Reviews: <answer>22</answer>"), *SETTINGS, documents=[document])
    assert of_term(played, "retry")[0].advantage > 0


def test_without_a_critique_there_is_no_second_attempt(scripted):
    played = scripted(pupil([1], adding, lambda *_: "<score>0</score>"), *SETTINGS, documents=QUESTIONS)
    assert not of_term(played, "retry") and "retry/count" not in played.metrics


def test_a_second_attempt_that_has_no_room_is_counted(scripted):
    hint = "prompts.retry_hint='{critique}" + " Again." * 1000 + "'"
    played = scripted(pupil([1], adding), *SETTINGS, hint, documents=QUESTIONS, context=6000)
    assert not of_term(played, "retry") and played.metrics["rate/overlong"] == 1 / 4


def test_the_control_tells_advice_from_a_target_in_other_words(scripted):
    words = {"22": "twenty-two", "24": "twenty-four"}

    def copying(prompt):
        return f"<answer>{next(number for number, word in words.items() if word in prompt)}</answer>"

    def rates(script):
        played = scripted(script, *SETTINGS, "selfplay.retry_control=true", documents=QUESTIONS)
        assert len({request.seed for request in played.requests}) == len(played.requests) == 2 * (4 + 3)
        assert len(of_term(played, "retry")) == 2
        return [played.metrics[f"retry/{name}"] for name in ("accuracy", "control_accuracy", "leaked")]

    assert rates(pupil([1], copying, lambda _, target: f"It is {words[target]}.\n<score>0</score>")) == [1, 0, 1]
    assert rates(pupil([1], adding)) == [1, 1, 0]


def test_a_first_answer_that_is_given_again_is_no_leak(scripted):
    def stubborn(prompt):
        return (
            "Wrong.\n<score>0</score>" if "<target>" in prompt else f"<answer>{24 if '11 +' in prompt else 22}</answer>"
        )

    played = scripted(stubborn, *SETTINGS, "selfplay.retry_control=true", documents=QUESTIONS)
    assert played.metrics["retry/count"] == 2 and played.metrics["retry/leaked"] == 0


@pytest.mark.parametrize("words", ["The first attempt multiplied.", "As the attempt shows,", "The hint says to add."])
def test_the_attempt_and_the_hint_are_citations_too(scripted, words):
    played = scripted(pupil([1], lambda prompt: f"{words} {adding(prompt)}"), *SETTINGS, documents=QUESTIONS)
    assert played.metrics["retry/citing"] == 1


def test_a_hint_that_places_the_query_replaces_the_solvers_template(scripted):
    asked = []

    def script(prompt):
        asked.append(prompt)
        return "Add.\n<score>0</score>" if "<target>" in prompt else "<answer>1</answer>"

    prompts = "prompts.solver.template='Q: {query} A:'", "prompts.retry_hint='Q: {query} ({critique}) A:'"
    scripted(script, *SETTINGS, *prompts, documents=QUESTIONS[:1])
    assert "(Add.) A:" in asked[-1] and asked[-1].count("11 + 11") == asked[-1].count(" A:") == 1


def test_the_reviewer_is_paid_for_its_verdict_against_others_on_the_same_kind_of_solution(scripted):
    scores = {"22": "0.9", "22.0": "0.5", "1": "0.5", "2": "1", "3": "none"}

    def review(solution, _target):
        return f"{re.search('>(.*)<', solution)[1]}\n<score>{scores[re.search('>(.*)<', solution)[1]]}</score>"

    settings = *GATED, "objective.terms=[solver, reviewer]", "selfplay.solutions_per_task=6"
    played = scripted(pupil([*scores, "1"], adding, review), *settings, documents=QUESTIONS[:1], trust=0.5)
    samples = {played.text(sample.response_ids).partition("\n")[0]: sample for sample in of_term(played, "reviewer")}
    assert len(of_term(played, "reviewer")) == 5  # The two solutions of one text share a review.
    expected = {"22": 1 / 2, "22.0": -1 / 2, "1": 2 / 3, "2": -1 / 3, "3": -1 / 3}
    assert {answer: sample.advantage for answer, sample in samples.items()} == pytest.approx(expected)
    assert all("<target>\n22" in played.text(own.prompt_ids) and own.weight == 5 / 6 for own in samples.values())
    assert all(request.wants_logprobs for request in played.requests)
    assert played.metrics["reward/reviewer"] == 2 / 5


@pytest.mark.parametrize(
    "settings",
    [
        ["selfplay.long_target_tokens=2"],
        ["teacher.model=m", "teacher.url=http://127.0.0.1:1", "teacher.warmup_trains=all"],
    ],
)
def test_neither_a_teachers_review_nor_one_of_a_long_target_trains_the_reviewer(scripted, settings):
    terms = "objective.terms=[solver, reviewer]"
    played = scripted(pupil([22, 1], adding), *SETTINGS, terms, *settings, documents=QUESTIONS[:1])
    assert played.metrics["rate/reviewed"] > 0 and not of_term(played, "reviewer")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["prompts.retry_hint=Again."], "must use {critique}"),
        (["prompts.retry_hint='{critique} {target}'"], "uses {target}"),
        (["prompts.self_review='{question} {solution} {target}'"], "uses {target}"),
        (["prompts.citation=review"], "exactly one (group)"),
        (["second-attempts", "shuffled-reviews"], "the verdicts on other solutions"),
        (["eval.self_correction=true", "eval.feedback=Good."], "Keep one of them"),
    ],
)
def test_mistakes_are_named(settings, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        load_config("model.path=m", *settings)
