"""The worlds of the learning examples keep the promises on which their results rest."""

import json
import random
from importlib import import_module
from pathlib import Path
from statistics import fmean

import httpx
import pytest

from megatron_alive import load_config
from megatron_alive.base.json_files import encode_lines
from megatron_alive.selfplay.parsing import read_last, read_review

FOLDER = Path(__file__).parents[1] / "examples" / "learning"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return import_module


def test_no_two_documents_have_the_same_answer(example):
    sizes = example("sizes")
    assert len({sizes.last_steps(text, 5) for text in sizes.all_documents()}) == len(sizes.all_documents()) == 792


@pytest.mark.parametrize(
    ("answer", "review"),
    [
        ("ant cat dog pig cow", "ok ok ok ok sound 1"),
        ("ant cat pig dog cow", "ok ok third 0.4"),
        ("ant cat dog pig", "ok ok ok ok fifth 0.8"),
        ("", "first 0"),
    ],
)
def test_the_teacher_names_the_first_wrong_step(example, answer, review):
    message = {"role": "user", "content": f"Review ant cat dog pig cow against {answer} Verdict"}
    with example("sizes_teacher").teacher() as settings:
        url = load_config("model.path=m", *settings).teacher.url
        reply = httpx.post(f"{url}/chat/completions", json={"messages": [message]}).json()
    assert reply["choices"][0]["message"]["content"] == review


def test_pre_training_says_nothing_of_the_sizes(example):
    animals, rng = example("sizes").ANIMALS, random.Random(0)
    lessons = [example("sizes_model").lesson(rng) for _ in range(6000)]
    responses = [[word for word in response.split() if word in animals] for _, response in lessons]
    rises = [animals.index(words[0]) < animals.index(words[1]) for words in responses if len(words) > 1]
    assert fmean(rises) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("world", "recipe"),
    [
        ("brackets", FOLDER / "brackets.yaml"),
        ("equations", "equations"),
        ("facts", FOLDER / "recipe.yaml"),
        ("sorting", FOLDER / "sizes.yaml"),
    ],
)
def test_every_method_is_valid_and_differs_from_the_others(example, world, recipe):
    methods = example("compare").METHODS[world]
    configs = [load_config(str(recipe), "model.path=m", *own) for own in methods.values()]
    assert len({config.model_dump_json() for config in configs}) == len(methods)


def test_gsm8ks_calculations_give_each_set_of_numbers_once(example, tmp_path):
    answer = "6*4=<<6*4=24>>24, <<24/4=6>>6, <<2*2=4>>4, <<1.5+2=3.5>>3.5 and <<50-18=32>>32\n#### 32"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "?", "answer": answer}))
    assert example("equations").calculations([tmp_path / "rows.jsonl"]) == ["6 * 4 = 24", "50 - 18 = 32"]


def test_chained_calculations_put_one_in_the_place_of_its_result(example, tmp_path):
    answers = (
        "<<8*3=24>> <<24-4=20>> <<60/20=3>>",
        "<<2+3=5>> <<5*7=35>>",
        "<<9-4=5>> <<5*5=25>>",
        "<<3*8=24>> <<24-4=20>>",
    )
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"answer": answer}) for answer in answers))
    chained = example("equations").chained_calculations([tmp_path / "rows.jsonl"])
    assert chained == ["(8 * 3) - 4 = 20", "60 / (24 - 4) = 3"]


def test_granites_prompts_read_their_examples_and_keep_the_verdict_from_the_solver():
    prompts = load_config(str(FOLDER / "brackets.yaml")).prompts
    for shown in prompts.solver.examples:
        for ending in ("", "\n"):  # The model ends an answer with either.
            left, right = (
                shown.fields["query"].replace("x", read_last(prompts.solver.pattern, shown.reply + ending)).split("=")
            )
            assert eval(left) == eval(right)
    for shown in prompts.reviewer.examples:
        review = read_review(prompts.reviewer.pattern, shown.reply, "", cut_off=False)
        assert review.score == (shown.fields["answer"] == shown.fields["target"])
        assert review.critique.startswith("Good" if review.score else "The bracket")


def test_the_summary_pairs_the_last_answers_by_mask_and_by_seed(example, tmp_path):
    def run(name, *evaluations):
        for step, verdicts in zip((0, 10), evaluations, strict=True):
            (folder := tmp_path / name / f"evaluations/step_{step:06}").mkdir(parents=True)
            answers = [{"id": number, "correct": verdict == "1"} for number, verdict in enumerate(verdicts)]
            (folder / "heldout.jsonl").write_bytes(encode_lines(answers))
        (tmp_path / name / "metrics.jsonl").write_bytes(encode_lines([{"tokens/generated": 700}] * 2))
        return tmp_path / name

    runs = {
        "no-reviewer": [run("a", "1000", "1100"), run("b", "1000", "1000")],
        "default": [run("c", "1000", "1110"), run("d", "1000", "1100")],
    }
    *_, baseline, default = example("summary").table(runs).splitlines()
    assert baseline.startswith("| no-reviewer | 2 | 1,400 | 25.0% | 37.5% | 50.0, 25.0 |  |  |")
    assert default.startswith("| default | 2 | 1,400 | 25.0% | 62.5% | 75.0, 50.0 | +25.0 (-")
    assert "| +25.0 (+25.0 to +25.0) |" in default
    example("summary").plot(runs, "A world", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["facts", "sizes"])
def test_the_gradients_are_measured_against_solutions_that_the_reviewer_passes(example, name):
    world, rng = example("gradients").WORLDS[name], random.Random(0)
    for query, right in (world.task(rng) for _ in range(50)):
        assert query.split().count("_") == 1
        assert world.review(right, right).endswith(" 1")
        assert not world.review(right.rpartition(" ")[0], right).endswith(" 1")
