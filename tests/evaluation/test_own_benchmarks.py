"""A user's own benchmark, from the command's arguments to its prompts and verdicts. The rows are model-written."""

import asyncio
import json
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from pyarrow import Table, parquet
from transformers import AutoTokenizer, GenerationConfig

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.stop import Stop
from megatron_alive.cli.eval_arguments import eval_settings
from megatron_alive.config.schema import EvalConfig
from megatron_alive.evaluation.answer_keys import answers_key, usual_protocol, write_key
from megatron_alive.evaluation.evaluator import Evaluator
from megatron_alive.evaluation.folder import answers_file, claim_answers
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.launch.checks import checked_submission
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.staging import stage
from megatron_alive.launch.submission import Submission
from megatron_alive.rollout.request import Completion
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer
from tests.evaluation.test_scoring import write_rows
from tests.support.models import save_tokenizer

SUM = {"question": "2 + 2?", "answer": "4"}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "1 + 1?"},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": "And 2 + 2? Answer after ####."},
]
VERL = {
    "data_source": "sums",
    "prompt": TURNS,
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"question": "2 + 2?", "answer": "Twice two.\n#### 4"},
}
JUDGES = """
def one_argument(answer): return True
def scores(answer, target): return 1.0
def fails(answer, target): raise KeyError("unit")
async def within(answer, target): return target in answer
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_judges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judges.py").write_text(JUDGES)
    load_plugin.cache_clear()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def opened(tokenizer):
    def open_rows(rows, *settings, name="mine", suffix="jsonl", **custom):
        file = Path(f"rows.{suffix}")
        if suffix == "parquet":
            parquet.write_table(Table.from_pylist(rows), file)
        else:
            write_rows(file, rows)
        flags = {key: [value] for key, value in custom.items()}
        config = load_config(*eval_settings("m", [name, *settings], [str(file)], None, None, flags))
        return open_benchmark(name, config.eval).eval_set(Prompts(config.prompts, tokenizer))

    return open_rows


def is_right(eval_set, output, cut_off=False):
    answer = eval_set.read(output, cut_off)
    return answer is not None and asyncio.run(eval_set.judge(answer, eval_set.questions[0]))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_verls_rows_are_asked_as_transformers_renders_them(opened, tokenizer, suffix):
    eval_set = opened([VERL, VERL], suffix=suffix)
    theirs = AutoTokenizer.from_pretrained(tokenizer.folder).apply_chat_template(TURNS, add_generation_prompt=True)
    assert eval_set.prompts[0].tolist() == theirs["input_ids"]
    assert (eval_set.protocol["answer"], eval_set.protocol["judge"]) == ("reward_model.ground_truth", "number")
    assert is_right(eval_set, "In 3 steps.\n#### 4")


def test_a_sharegpt_row_and_a_path_from_a_lists_end_read_as_in_a_corpus(opened, tokenizer):
    row = {"conversations": [{"from": "human", "value": "Two and two?"}], "steps": ["2 + 2", "4"]}
    eval_set = opened([row], answer="steps.-1")
    assert "Two and two?" in tokenizer.decode(eval_set.prompts[0].tolist()) and is_right(eval_set, "#### 4")


def test_turns_stay_text_and_a_last_reply_is_not_shown(opened, tokenizer):
    turns = [{"role": role, "content": "<|im_end|>"} for role in ("system", "user")]
    (prompt,) = opened([{"messages": [*turns, {"role": "assistant", "content": "Oslo"}], "answer": "Oslo"}]).prompts
    assert prompt.tolist().count(258) == 2 and "Oslo" not in tokenizer.decode(prompt.tolist())


@pytest.mark.parametrize(
    ("row", "custom", "prompt"),
    [
        (SUM, {}, "Question: 2 + 2?\n\nReason step by step, and put your final answer in \\boxed{}.\nAnswer: Let's"),
        (SUM, {"prompt": "Q: {question}\nA:"}, "Q: 2 + 2?\nA:"),
        (SUM | {"Context": "Base ten."}, {"prompt": "{question}"}, "Base ten.\n\n2 + 2?"),
        (VERL, {"prompt": "{question}!"}, "Be brief.\n\n1 + 1?\n\n2\n\nAnd 2 + 2? Answer after ####.!"),
        (VERL, {"question": "{data_source}: {prompt.1.content}", "prompt": "{question}"}, "sums: 1 + 1?"),
        ({"a.b": "Why?", "answer": "x"}, {"question": "a.b", "prompt": "{question}"}, "Why?"),
    ],
)
def test_the_plain_prompt(opened, tokenizer, row, custom, prompt):
    (ids,) = opened([row], "prompts.style=plain", **custom).prompts
    assert tokenizer.decode(ids.tolist()).removesuffix(" think step by step.") == prompt


@pytest.mark.parametrize(
    ("answer", "custom", "judge", "right", "wrong"),
    [
        ("Oslo", {}, "exact", "The answer is \\text{oslo}.", "Not Oslo"),
        (["Oslo", "Christiania"], {}, "exact", "Christiania", "Bergen"),
        ("It doubles.\n#### 1,200", {}, "number", "So 1200 pens.", "So 120 pens."),
        (1e-7, {}, "number", "\\boxed{0.0000001}", "\\boxed{0.0000002}"),
        (0, {}, "number", "It is 0", "It is 1"),
        ("(B)", {}, "letter", "B", "\\boxed{A, B}"),
        ("$\\frac{1}{2}$", {}, "formula", "\\boxed{0.5}", "\\boxed{2}"),
        ("0.5", {"judge": "exact"}, "exact", "\\boxed{0.5}", "\\boxed{\\frac12}"),
        ("Oslo", {"pattern": "<a>(.*?)</a>"}, "exact", "<a>Oslo</a> \\boxed{Rome}", "\\boxed{Oslo}"),
        ("Oslo", {"judge": "judges.py:within"}, "within", "In Oslo, I think", "\\boxed{Rome}, not Oslo"),
        ({"km": 3}, {"judge": "judges.py:within"}, "within", 'So {"km": 3}', "3"),
    ],
)
def test_each_judge(opened, answer, custom, judge, right, wrong):
    eval_set = opened([{"question": "?", "answer": answer}], **custom)
    assert eval_set.protocol["judge"].split()[0] == judge
    assert is_right(eval_set, right) and not is_right(eval_set, wrong)


def test_an_output_that_was_cut_off_does_not_count_whole(opened):
    assert not is_right(opened([{"question": "?", "answer": "Oslo"}]), "Oslo", cut_off=True)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("answers", [("B", "A"), (1, 0), ("2", "1")])
def test_an_option_is_named_by_its_letter_or_index_or_text(opened, answers, suffix):
    rows = [{"Question": "Which?", "choices": ["1", "2"], "answer": answer} for answer in answers]
    questions = opened(rows, suffix=suffix).questions
    assert [question.references for question in questions] == [("B",), ("A",)]
    assert questions[0].text == "Which?\n\nA. 1\nB. 2"


def test_a_limit_does_not_change_the_judge(opened):
    rows = [SUM] * 30 + [{"question": "?", "answer": "four"}]
    eval_set = opened(rows, "eval.limit=2")
    assert (len(eval_set.questions), eval_set.protocol["judge"]) == (2, "exact, number")


def test_stored_answers_depend_on_the_judges_file_and_on_whether_there_was_a_judge(opened):
    def claim(**custom):
        eval_set = opened([SUM], name="gsm8k", **custom)
        claim_answers(Path("out"), eval_set, "weights", {})
        answers_file(Path("out"), eval_set).write_text("{}\n")

    claim(judge="judges.py:within")
    claim(judge=f"{shutil.copy('judges.py', 'moved.py')}:within")
    Path("edited.py").write_text(JUDGES.replace("target in answer", "answer in target"))
    for custom in ({"judge": "edited.py:within"}, {}):
        with pytest.raises(UserError, match="differ in: judge"):
            claim(**custom)


def test_top_p_is_asked_for_and_makes_another_evaluation_unless_it_is_1(opened, tokenizer):
    eval_set, servers = opened([SUM], "eval.temperature=1", "eval.top_p=0.9"), MagicMock(urls=["a"])
    client = servers.client.return_value.__aenter__.return_value
    client.context.return_value, client.generate.return_value = 1000, Completion(np.ones(1, int), np.ones(0), False)
    file = answers_file(Path("out"), eval_set)
    asyncio.run(Evaluator(1, tokenizer, servers, Stop()).answer_all(eval_set, file))
    assert client.generate.call_args.args[0].top_p == 0.9

    whole, narrowed = (usual_protocol(EvalConfig(temperature=1, top_p=top_p), None, True) for top_p in (1, 0.9))
    assert narrowed == whole | {"top_p": 0.9} and "top_p" not in whole
    for stored, wanted in ((whole, narrowed), (narrowed, whole)):
        write_key(file, answers_key(eval_set, "weights", stored))
        with pytest.raises(UserError, match="differ in: top_p"):
            claim_answers(Path("out"), eval_set, "weights", wanted)


@pytest.mark.parametrize(
    ("row", "arguments", "cause"),
    [
        (SUM, ["../up"], "cannot name a benchmark"),
        (SUM, ["a" * 65], "cannot name a benchmark"),
        (SUM, ["tokens"], "tables of results use that word"),
        (SUM, ["gsm8k_low"], "could not be told from those of 'gsm8k'"),
        (SUM, ["mine", "gsm8k"], "NAME --data NAME=FILE"),
        (SUM, ["mine", "--judge=fuzzy"], "one of: auto, exact"),
        (SUM, ["mine", "--judge=judges.py:absent"], "has no function 'absent'"),
        (SUM, ["mine", "--judge=judges.py:one_argument"], "will be called with (answer, target)"),
        (SUM, ["mine", "--judge=judges.py:scores"], "must return True or False, but returned 1.0"),
        (SUM, ["mine", "--judge=judges.py:fails"], "raised KeyError: 'unit'"),
        (SUM, ["mine", "--judge=judges.py:fails"], "Its input was: '4', '4'"),
        (SUM, ["mine", "--judge=letter"], "line 1: the answer '4' is no letter"),
        (SUM, ["mine", "--prompt=Solve {problem}"], "must use {question}"),
        (SUM, ["mine", "--pattern=("], "no regular expression"),
        (SUM, ["mine", "eval.custom={mine: {jugde: exact}}"], "eval.custom.mine.jugde is not a setting"),
        (SUM, ["mine", "eval.custom={nine: {judge: exact}}"], "eval.custom names 'nine'"),
        (SUM, ["gsm8k", "--question=q"], "gsm8k is read in a fixed way"),
        (SUM, ["heldout", "--judge=exact"], "heldout uses prompts.solver"),
        (SUM, ["heldout"], "eval.heldout_documents is 0"),
        (SUM | {"answer": None}, ["mine", "--answer=answer"], "the answer in 'answer' is empty"),
        (SUM | {"options": ["x", "y"]}, ["mine"], "names none of its 2 options"),
        ({"q": "?", "answer": "4"}, ["mine"], "Its columns are: q, answer. Name the column with --question"),
        (VERL, ["mine", "--answer=reward_model"], "has the fields ['style', 'ground_truth']"),
        (VERL, ["mine", "--answer=reward_model.truth"], "reward_model.style, reward_model.ground_truth"),
        (VERL | {"prompt": TURNS[:1]}, ["mine"], "has no turn of the user"),
        (VERL, ["gsm8k"], "under a name of your own"),
    ],
)
def test_mistakes_are_named_before_anything_starts(alive, tiny, row, arguments, cause):
    file = write_rows(Path("rows.jsonl"), [row])
    status, _, errors = alive("eval", tiny("qwen3"), *arguments, "--data", file, "--out=out")
    assert status == 2 and cause in errors
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["eval.benchmarks=[mine]"], "give its file in eval.data"),
        (["eval.data={mine: rows.jsonl}"], "add it to eval.benchmarks"),
        (["eval.benchmarks=[a, A]", "eval.data={a: x, A: x}"], "could not be told"),
        (["eval.benchmarks=[gsm8k]", "eval.custom={gsm8k: {judge: 'judges.py:absent'}}"], "has no function"),
    ],
)
def test_mistakes_are_named_before_training(alive, tiny, settings, cause):
    status, _, errors = alive("train", "quickstart", f"model.path={tiny('qwen3')}", *settings)
    assert status == 2 and cause in errors


def test_flags_add_to_a_recipe_and_its_other_benchmarks_are_left_out():
    files = {"a": "a.csv", "b": "b.csv"}
    custom = {"a": {"judge": "exact", "answer": "x"}, "b": {"judge": "letter"}}
    Path("recipe.yaml").write_text(json.dumps({"eval": {"data": files, "custom": custom}}))
    words = ["a", "dapo", "recipe.yaml"]  # The second is a shipped recipe's name too.
    settings = load_config(*eval_settings("m", words, ["dapo=k=v/d.csv"], None, None, {"judge": ["a=number"]})).eval
    assert (settings.benchmarks, settings.data) == (("a", "dapo"), {"a": "a.csv", "dapo": "k=v/d.csv"})
    assert {name: (each.judge, each.answer) for name, each in settings.custom.items()} == {"a": ("number", "x")}


def test_a_job_gets_the_file_and_a_copy_of_the_judge(tiny, tmp_path, monkeypatch):
    file, cluster = write_rows(Path("rows.jsonl"), [SUM]), Cluster(executor="local")
    settings = eval_settings(str(tiny("qwen3")), ["mine"], [file], None, None, {"judge": ["judges.py:within"]})
    submission = checked_submission("evaluation", settings, cluster)
    config = submission.config
    here = open_benchmark("mine", config.eval)
    (job := tmp_path / "job").mkdir()
    stage(submission, job)
    Path("judges.py").unlink()
    monkeypatch.chdir(job)
    load_plugin.cache_clear()  # The job is another process.
    there = open_benchmark("mine", Submission.read(job).config.eval)
    assert (there.questions, there.protocol) == (here.questions, here.protocol)


@pytest.mark.parametrize(
    ("flags", "ssh"), [(["--dry-run"], {}), ([], {"ssh": {"host": "127.0.0.1", "user": "me"}, "job_dir": "/jobs"})]
)
def test_a_dry_run_and_a_job_over_ssh_check_the_style_of_a_model_that_is_here(
    alive, tiny, tmp_path, monkeypatch, flags, ssh
):
    monkeypatch.setattr("megatron_alive.launch.submit.submit", lambda *_: 0)
    Path("cluster.yaml").write_text(json.dumps({"account": "a"} | ssh))
    base = shutil.copytree(tiny("qwen3"), tmp_path / "base")
    GenerationConfig(eos_token_id=256).save_pretrained(base)
    command = [
        "eval",
        tmp_path / "absent",
        "gsm8k",
        "--base",
        base,
        "--out",
        tmp_path / "out",
        "--cluster=cluster.yaml",
    ]
    status, _, errors = alive(*command, *flags)
    assert status == 0, errors
    (base / "chat_template.jinja").unlink()
    assert "has no chat template" in alive(*command, *flags, "prompts.style=chat")[2]
