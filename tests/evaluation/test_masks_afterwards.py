"""Held-out masks for the weights of a finished run: here the one that the first release wrote."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_alive import load_config
from megatron_alive.cli.eval_arguments import eval_settings
from megatron_alive.driver.preflight import preflight
from megatron_alive.standalone.evaluate import open_inputs
from tests.support.command import read_lines

FIXTURE = Path(__file__).parents[1] / "released" / "format_1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def opened(model, *settings, data=(), base=None):
    return open_inputs(load_config(*eval_settings(model, ["heldout", *settings], data, base, None)))


def write_changed_config(name, section, **values):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config[section] |= values
    Path(name).write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("arguments", "held_out"),
    [(["run"], True), (["run/checkpoints/step_000002"], True), (["model", "recipe.yaml"], None)],
)
def test_the_masks_are_those_of_the_run(arguments, held_out):
    inputs = opened(*arguments)
    (eval_set,) = inputs.eval_sets["model"]
    during = read_lines(Path("run/evaluations/step_000002/heldout.jsonl"))
    assert [(q.text, list(q.references)) for q in eval_set.questions] == [
        (a["question"], a["references"]) for a in during
    ]
    assert "Fill: a _ c d nnn" in inputs.models["model"].tokenizer.decode(eval_set.prompts[0].tolist())
    assert inputs.exposures["model"].held_out is held_out


def test_a_run_on_fixed_questions_from_a_mix_gives_its_questions():
    write_changed_config("run/config.yaml", "selfplay", constructor="questions")
    write_changed_config("run/config.yaml", "data", path="", sources=[{"path": "sums.jsonl", "weight": 1e-5}])
    (eval_set,) = opened("run").eval_sets["model"]
    asked = {f"{row['question']}\n\nAnswer: _" for row in read_lines(Path("sums.jsonl"))}
    assert len(asked & {question.text for question in eval_set.questions}) == len(eval_set.questions) == 2


def test_a_corpus_that_has_moved_is_named_and_recognised(alive):
    Path("corpus.jsonl").rename("moved.jsonl")
    status, _, errors = alive("eval", "run", "heldout")
    assert status == 2 and "--data heldout=FILE" in errors
    assert opened("run", data=["moved.jsonl"]).exposures["model"].held_out is True


def test_fewer_documents_were_held_out_too_and_those_of_another_corpus_are_unknown():
    assert opened("run", "eval.heldout_documents=1").exposures["model"].held_out is True
    assert opened("run", data=["sums.jsonl"]).exposures["model"].held_out is None


@pytest.mark.parametrize("config", ["config.yaml", "config-until-step_000001-1.yaml"])
def test_a_run_that_ever_held_nothing_out_is_warned_of(capsys, config):
    write_changed_config(f"run/{config}", "eval", heldout_documents=0)
    assert opened("run", "eval.heldout_documents=2").exposures["model"].held_out is False
    assert "2 of these 2 documents were NOT held out" in capsys.readouterr().err


def test_a_branch_has_seen_what_its_parent_saw():
    shutil.copytree("run", "parent")
    write_changed_config("parent/config.yaml", "eval", heldout_documents=1)
    write_changed_config("run/config.yaml", "written_by", parent={"run": "parent", "step": 2})
    assert opened("run").exposures["model"].held_out is False
    shutil.rmtree("parent")
    assert opened("run").exposures["model"].held_out is None


def test_a_replay_has_seen_what_it_replayed():
    shutil.copytree("run", "recording")
    write_changed_config("run/config.yaml", "run", replay="recording")
    assert opened("run").exposures["model"].held_out is None
    assert opened("run", "eval.heldout_documents=4").exposures["model"].held_out is False


def masks_of_a_run(*settings):
    """Returns the name under which a run with these settings would score its masks."""
    return preflight(load_config("run/config.yaml", *settings)).eval_sets[0].name


@pytest.mark.parametrize(
    "start",
    [
        ["run.dir=new", "run.branch_from=run"],
        ["run.dir=new", "model.path=run/checkpoints/step_000002"],
        ["run.accept_changes=true"],
    ],
    ids=["branch", "from its weights", "resume"],
)
def test_a_run_does_not_call_masks_held_out_if_its_weights_may_have_seen_them(start):
    assert masks_of_a_run(*start) == "heldout"
    assert masks_of_a_run(*start, "eval.heldout_documents=4") == "trained-on-masks"


def test_what_a_parent_did_after_the_branch_does_not_count():
    shutil.copy("run/config.yaml", "run/config-until-step_000002-1.yaml")
    write_changed_config("run/config.yaml", "eval", heldout_documents=0)
    assert masks_of_a_run("run.dir=new", "run.branch_from=run", "eval.heldout_documents=2") == "heldout"


def test_documents_are_known_by_their_text_after_the_corpus_has_been_rewritten():
    drawn = json.loads(Path("run/checkpoints/step_000002/alive.json").read_text())["documents"]
    texts = [document.text for document in preflight(load_config("run/config.yaml")).corpus.documents(0, drawn)]
    fresh = [f"a b c d new{number}" for number in range(4)]
    for rewritten, name, held_out in [(texts, "trained-on-masks", False), (fresh, "heldout", True)]:
        Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rewritten))
        assert masks_of_a_run("run.dir=new", "run.branch_from=run") == name
        assert opened("run").exposures["model"].held_out is held_out
