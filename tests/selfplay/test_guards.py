"""Each guard and its metric, on an episode whose numbers are worked out by hand."""

import math
from collections import defaultdict

import pytest

from megatron_alive import Document

DOCUMENT = Document("Two and two make four, and the square of three is plainly nine, as everybody learns at school.")
SPANS = "four", "nine", "four", "seven"
# Each task gets these four answers. So `four` is solved by half, `nine` by none, and `seven` is invalid.
REVIEWS = {
    "four": "Sound.\n<score>1</score>",
    "4": "It should be FOUR, in words.\n<score>0.5</score>",
    "Four": "Sound, with a capital.\n<score>1</score>",
    "fourteen": "Far from fourteen.\n<score>0</score>",
}


@pytest.fixture
def play(scripted):
    def played(*settings):
        spans, counts = iter(SPANS), defaultdict(int)

        def script(prompt):
            if "<attempt>" in prompt:
                return next(review for answer, review in REVIEWS.items() if f"<answer>{answer}</answer>" in prompt)
            if "<passage>" in prompt:
                counts[prompt] += 1
                return f"<answer>{list(REVIEWS)[(counts[prompt] - 1) % 4]}</answer>"
            return f"<span>{next(spans)}</span>"

        sizes = "selfplay.tasks_per_document=4", "selfplay.solutions_per_task=4"
        return scripted(script, "paper", *sizes, *settings, documents=[DOCUMENT])

    return played


def by_answer(task, key):
    return [next(own[key] for own in task["solutions"] if own["answer"] == answer) for answer in REVIEWS]


def test_without_the_deviation_an_unsolved_groups_advantages_keep_their_small_size(play):
    usual, plain = play(), play("objective.divide_by_deviation=false")
    # The rewards are 1.6, 0.3, 1.6, 0 where `four` is hidden, and 0.6, 0.3, 0.6, 0 where `nine` is.
    assert by_answer(plain.tasks[0], "advantage") == pytest.approx([0.725, -0.575, 0.725, -0.875])
    assert by_answer(plain.tasks[1], "advantage") == pytest.approx([0.225, -0.075, 0.225, -0.375])
    assert [task["advantage"] for task in plain.tasks] == [0.25, -0.25, 0.25, -0.25]
    assert plain.metrics["advantage/unsolved"] == pytest.approx(0.9 / (0.9 + 2 * 2.9))
    unsolved, solved = 0.9 / math.sqrt(0.2475 / 3), 2.9 / math.sqrt(2.1475 / 3)
    assert usual.metrics["advantage/unsolved"] == pytest.approx(unsolved / (unsolved + 2 * solved), rel=1e-5)


def test_a_dropped_group_gives_no_solver_sample_and_still_gives_fcps(play):
    usual, dropping = play(), play("objective.drop_unsolved=true")
    counts = [[[s.term for s in own.samples].count(term) for term in ("solver", "fcp")] for own in (usual, dropping)]
    assert counts == [[12, 12], [8, 12]]
    assert dropping.metrics["advantage/unsolved"] == 0


def test_spices_reward(play):
    tasks = play("selfplay.constructor_reward=megatron_alive.rewards:spice").tasks
    assert [task["reward"] for task in tasks] == pytest.approx([1, 0.04394, 1, -0.1], abs=1e-5)


def test_a_repeated_span_pays_for_its_fraction_of_the_documents_tasks(play):
    played = play("selfplay.repeat_penalty=0.4")
    assert [task["reward"] for task in played.tasks] == pytest.approx([0.5 - 0.2, -0.1, 0.5 - 0.2, -0.1])
    assert played.metrics["reward/constructor/repeats"] == pytest.approx(-0.15)


def test_a_hidden_target_leaves_fcps_prompt_and_stays_in_the_record(play):
    usual, hiding = play("selfplay.hide_target_from_fcp=false"), play()
    assert (usual.metrics["rate/revealing"], hiding.metrics["rate/revealing"]) == (2 / 12, 0)
    prompts = [hiding.text(sample.prompt_ids) for sample in hiding.samples if sample.term == "fcp"]
    assert sum("It should be [MASK], in words." in prompt for prompt in prompts) == 2
    assert sum("It should be FOUR" in prompt for prompt in prompts) == 1  # where the target is `nine`
    assert sum("Far from [MASK]." in prompt for prompt in prompts) == 3
    assert by_answer(hiding.tasks[0], "critique")[1] == "It should be FOUR, in words."


def test_the_score_of_wrong_answers(play):
    assert play().metrics["review_score/wrong"] == pytest.approx((0.5 + 2.5 + 0.5) / 8)


def test_shuffled_reviews_keep_a_groups_scores_and_each_scores_critique(play):
    usual, shuffled = play(), play("shuffled-reviews", "selfplay.hide_target_from_fcp=false")

    def reviews(played):
        return [[(own["score"], own["critique"]) for own in task["solutions"]] for task in played.tasks]

    assert list(map(sorted, reviews(shuffled))) == list(map(sorted, reviews(usual)))
    assert [by_answer(task, "score") for task in shuffled.tasks[:3]] != [[1, 0.5, 1, 0]] * 3
    solutions = [own for task in shuffled.tasks for own in task["solutions"]]
    assert all(own["reward"] == own["match"] + 0.6 * own["score"] for own in solutions)
    prompts = [shuffled.text(sample.prompt_ids) for sample in shuffled.samples if sample.term == "fcp"]
    assert all(own["critique"] in prompt for own, prompt in zip(solutions, prompts, strict=True))
