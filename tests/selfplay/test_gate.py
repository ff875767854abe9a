"""The default's gate on reviews, and its handling of repeats, on scripts whose numbers are worked out by hand."""

import random
import re
from collections import defaultdict

import pytest

from megatron_alive import Document
from megatron_alive.selfplay.trust import Evidence, concordance

LONG = "the square of three is plainly nine"
DOCUMENT = Document(f"Two and two make four, and {LONG}, as everybody learns at school in the first years.")
ANSWERS = {
    "four": ["four", "five", "six", "seven"],
    "school": ["school"] * 4,
    "years": ["days", "weeks", "hours", "terms"],
    LONG: ["the square of three is nine", "a", "b", "c"],
}
ONE_MATCH = [1.5, -0.5, -0.5, -0.5]


def judge(answer, target):
    return 1 if answer == target else 0.1 * answer.startswith(("the square", "five", "days"))


@pytest.fixture
def play(scripted):
    def played(*settings, spans=tuple(ANSWERS), reviewer=judge, answers=ANSWERS, **options):
        named, counts = iter(spans), defaultdict(int)

        def script(prompt):
            if "<attempt>" in prompt:
                target = re.search(r"<target>\n(.*)", prompt)[1]
                answer = re.search(r"<attempt>\n<answer>(.*)</answer>", prompt)
                return f"Checked.\n<score>{reviewer(answer and answer[1], target)}</score>"
            if "<passage>" in prompt:
                counts[prompt] += 1
                hidden = next((own for span, own in answers.items() if span not in prompt), ["none"] * 4)
                answer = hidden[(counts[prompt] - 1) % 4]
                return "I give up." if answer is None else re.sub("^([^…]*)", r"<answer>\1</answer>", answer)
            return f"<span>{next(named)}</span>"

        sizes = f"selfplay.tasks_per_document={len(spans)}", "selfplay.solutions_per_task=4"
        return scripted(script, *sizes, *settings, documents=[DOCUMENT], **options)

    return played


def ranked(task, key):
    return sorted((solution[key] for solution in task["solutions"]), reverse=True)


def reviews(played):
    return [sum(own["reviewer"] is not None for own in task["solutions"]) for task in played.tasks]


def fcp(played):
    return [sample for sample in played.samples if sample.term == "fcp"]


def test_an_untrusted_reviewer_is_only_checked_and_changes_nothing(play):
    played, without = play(), play("no-reviewer")
    assert reviews(played) == [2, 0, 0, 1] and not fcp(played)
    assert (played.metrics["reviewer/checked"], played.metrics["reviewer/concordance"]) == (2, 1)
    for key in ("reward", "advantage"):
        assert [ranked(task, key) for task in played.tasks] == [ranked(task, key) for task in without.tasks]
    assert ranked(played.tasks[0], "advantage") == pytest.approx(ONE_MATCH, rel=1e-5)


def test_every_review_is_counted_in_the_generated_tokens(play):
    extra = play().metrics["tokens/generated"] - play("no-reviewer").metrics["tokens/generated"]
    # Three of the run's own solutions, and the long one that was given its target. A token is a byte here.
    assert 4 * len("Checked.\n<score>1</score>") <= extra <= 4 * len("Checked.\n<score>0.1</score>")


def test_the_solution_that_checks_the_reviewer_differs_only_in_its_answer(play):
    played = play(spans=[LONG, "absent"], answers={LONG: ["a"] * 4})
    prompts = [played.text(request.prompt_ids) for request in played.requests]
    attempts = {found[1] for prompt in prompts if (found := re.search(r"<attempt>\n(.*)", prompt))}
    assert attempts == {"<answer>a</answer>", f"<answer>{LONG}</answer>"}


def test_solutions_of_one_text_share_a_review(play):
    played = play(spans=["four", "absent"], answers={"four": ["four", "six", "four", "six"]}, trust=1)
    assert ranked(played.tasks[0], "score") == [1, 1, 0, 0] and len(fcp(played)) == 4
    assert len(played.requests) == 2 + 4 + 2
    assert played.metrics["tokens/prompt"] == sum(len(request.prompt_ids) for request in played.requests)


def test_a_trusted_one_counts_by_its_trust_where_results_are_mixed_or_the_target_is_long(play):
    played = play(trust=0.5)
    mixed, solved, unsolved, long = played.tasks
    assert reviews(played) == [4, 0, 0, 4]
    assert ranked(mixed, "reward") == pytest.approx([1 + 0.5 * 0.6, 0.5 * 0.6 * 0.1, 0, 0])
    assert ranked(solved, "advantage") == ranked(unsolved, "advantage") == [0] * 4
    # A score of 0.1 at half trust is a twentieth of a match. Without the floor it would be a whole one.
    assert ranked(long, "advantage") == pytest.approx([0.05 * own for own in ONE_MATCH], rel=1e-5)
    assert [sample.weight for sample in fcp(played)] == [0.5 * 8 / 16] * 8
    assert played.metrics["rate/usable"] == 0.5


def test_the_paper_reviews_everything_in_full_and_has_no_floor(play):
    played = play("paper")
    assert reviews(played) == [4] * 4 and [sample.weight for sample in fcp(played)] == [1] * 16
    assert ranked(played.tasks[0], "reward") == pytest.approx([1.6, 0.06, 0, 0])
    for unmatched in played.tasks[2:]:
        assert ranked(unmatched, "advantage") == pytest.approx(ONE_MATCH, rel=1e-4)
    assert [task["advantage"] for task in played.tasks] == pytest.approx(ONE_MATCH, rel=1e-5)


@pytest.mark.parametrize(("reviewer", "is_trusted"), [(judge, True), (lambda *_: 0.7, False), (None, False)])
def test_where_no_target_ever_matches_only_a_reviewer_that_can_judge_earns_a_say(play, reviewer, is_trusted):
    rng, evidence = random.Random(0), Evidence()
    for _ in range(12):
        options = {"spans": [LONG, "absent"], "reviewer": reviewer or (lambda *_: rng.choice([0, 0.5, 1]))}
        played = play(trust=evidence.trust, **options)
        evidence = evidence.after(played.metrics)
    assert played.metrics["accuracy"] == 0
    assert any(ranked(played.tasks[0], "advantage")) == bool(fcp(played)) == is_trusted


@pytest.mark.parametrize("recipes", [(), ("paper",)])
def test_fcp_imitates_no_solution_that_was_cut_off_or_has_no_answer(play, recipes):
    answers = {"four": ["four", "five… and so…", None, "six"]}
    played = play(*recipes, spans=["four", "absent"], answers=answers, reviewer=lambda *_: 1, trust=1)
    imitated = {played.text(sample.response_ids) for sample in fcp(played)}
    assert imitated == {"<answer>four</answer>", "<answer>six</answer>"}


def test_a_users_own_reward_sees_every_review(play):
    played = play("selfplay.solver_reward=megatron_alive.rewards:length_penalty")
    assert reviews(played) == [4] * 4 and not fcp(played)


def test_concordance_counts_pairs():
    assert concordance([1, 0.5], [0.5, 0]) == 0.75
    assert concordance([0], [1]) == -1
    assert concordance([], [1]) is None


def test_trust_grows_with_the_evidence_and_goes_when_the_reviewer_fails():
    def step(tasks, mean):
        return {"reviewer/checked": tasks, "reviewer/concordance": mean}

    assert Evidence().after(step(3, 1)).trust == Evidence().after(step(1000, 0)).trust == 0
    # Wilson's bound for n of n is n / (n + 1.96²).
    assert Evidence().after(step(8, 1)).after(step(8, 1)).trust == pytest.approx(2 * 16 / 19.841459 - 1)
    evidence = Evidence().after(step(5000, 1))
    assert evidence.after(step(0, None)) == evidence
    assert evidence.after(step(50, 0)).after(step(50, 0)).after(step(50, 0)).trust == 0


def test_a_repeat_gives_way_to_an_unused_span_and_shares_the_first_ones_reward(play):
    played = play(spans=["four", "four", "years", "four"])
    assert [task.get("repeats") for task in played.tasks] == [None, 0, None, 0]
    assert len({task["query"] for task in played.tasks}) == 4
    assert [task["reward"] for task in played.tasks] == [0.25, 0.25, 0, 0.25]
    # The floor is 0.5, the deviation of one reward of 1 among four.
    assert [task["advantage"] for task in played.tasks] == pytest.approx([0.125, 0.125, -0.375, 0.125], rel=1e-5)
    assert played.metrics["rate/duplicate"] == 0.5
    trained = [played.text(sample.response_ids) for sample in played.samples if sample.term == "constructor"]
    assert trained == [f"<span>{span}</span>" for span in ("four", "four", "years", "four")]


def test_a_lottery_that_everyone_names_pays_less_than_a_task_that_is_solved_half_the_time(play):
    answers = ANSWERS | {"years": ["years", "years", "days", "terms"]}
    spans = ["four", "four", "four", "years"]
    default, paper = (play(*own, spans=spans, answers=answers).tasks for own in ([], ["paper"]))
    assert default[3]["advantage"] > 0 > default[0]["advantage"]
    assert paper[3]["advantage"] < 0 < paper[0]["advantage"]


def test_a_users_constructor_reward_is_shown_the_span_that_the_constructor_named(play):
    played = play("selfplay.constructor_reward=megatron_alive.rewards:uncertainty", spans=["four", "four"])
    assert [task["reward"] for task in played.tasks] == [0.25, 0.25]
