import json

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.cli.eval_arguments import eval_settings
from megatron_alive.driver.preflight import preflight


@pytest.fixture
def opened(tiny, tmp_path, monkeypatch):
    """Ten documents of several pieces and chunks, each twice. Every word names its document."""
    monkeypatch.setattr("megatron_alive.corpus.index.PIECE_CHARACTERS", 200)
    texts = [" ".join(f"{letter}{n}." for n in range(100)) for letter in "abcdefghij"]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts * 2))
    base = f"model.path={tiny('qwen3')}", f"data.path={tmp_path / 'corpus.jsonl'}", "data.max_tokens=64"
    return lambda *settings: preflight(load_config(*base, *settings))


def test_documents_are_held_out_whole_and_their_masks_are_the_same_for_every_seed(opened):
    first, second = (opened("eval.heldout_documents=3", f"run.seed={seed}") for seed in (0, 1))
    (eval_set,) = first.eval_sets
    assert eval_set.questions == second.eval_sets[0].questions
    assert [question.group for question in eval_set.questions] == [0] * 4 + [1] * 4 + [2] * 4
    assert all(
        "[MASK]" in question.text and question.references[0] + "." not in question.text
        for question in eval_set.questions
    )
    held = {question.references[0][0] for question in eval_set.questions}
    assert {document.text[0] for document in first.corpus.documents(0, 600)} == set("abcdefghij") - held


def test_holding_out_everything_is_refused(opened):
    with pytest.raises(UserError, match="would take 20 of the 20"):
        opened("eval.heldout_documents=20")
    with pytest.raises(UserError, match="copy of one that is"):
        opened("eval.heldout_documents=19").corpus.documents(0, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "quickstart", "eval.every=5"], "nothing to score"),
        (["train", "quickstart", "eval.benchmarks=[gsm9k]"], "the benchmarks are: gsm8k"),
        (["eval", "http://me:hunter2@127.0.0.1:1", "gsm8k"], "without a password"),
        (["eval", "m", "gsm9k"], "'gsm9k' is no benchmark"),
        (["eval", "m", "table1", "--data", "rows.jsonl"], "--data mmlu-pro=rows.jsonl"),
        (["eval", "./absent", "gsm8k", "--data", "rows.jsonl"], "The benchmark 'rows.jsonl' is no file"),
    ],
)
def test_mistakes_are_named(alive, tiny, arguments, cause):
    status, _, errors = alive(*arguments, *[f"model.path={tiny('qwen3')}"] * (arguments[0] == "train"))
    assert status == 2 and cause in errors and "hunter2" not in errors


def test_a_runs_weights_are_scored_in_the_style_that_it_trained_in(tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "config.yaml").write_text("prompts: {style: plain, thinking: false}")
    prompts = load_config(*eval_settings(str(tmp_path / "hf"), ["table1"], [], None, None)).prompts
    assert (prompts.style, prompts.thinking) == ("plain", False)


@pytest.mark.parametrize("style", ["chat", "plain"])
def test_a_feedback_comes_before_held_out_masks_and_benchmarks_questions(opened, tmp_path, style):
    (tmp_path / "sums.jsonl").write_text(json.dumps({"question": "What is 1 + 1?", "answer": "#### 2"}))
    settings = "eval.heldout_documents=1", "eval.benchmarks=[gsm8k]", f"eval.data={{gsm8k: {tmp_path}/sums.jsonl}}"
    settings += f"prompts.style={style}", "prompts.fcp.feedback_first=true", "eval.max_tokens=9"
    plain, praised = opened(*settings), opened(*settings, "eval.feedback=Right.")
    decode = plain.policy.prompts.tokenizer.decode
    for without, conditioned in zip(plain.eval_sets, praised.eval_sets, strict=True):
        before, _, after = decode(conditioned.prompts[0].tolist()).partition("<EF>Right.</EF>\n")
        assert before + after == decode(without.prompts[0].tolist())
        assert after.startswith(("<passage>", "What is", "Question: What is"))
        assert conditioned.protocol == without.protocol | {"feedback": "Right."}


def test_a_run_is_scored_under_the_feedback_that_it_was_trained_for(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "config.yaml").write_text("eval: {feedback: 'Right: well done.'}")
    assert load_config(*eval_settings(str(tmp_path), ["table1"], [], None, None)).eval.feedback == "Right: well done."
