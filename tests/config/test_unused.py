"""A setting that the user gives, and that has no effect, is said to have none."""

import ast
import inspect
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.config import unused
from megatron_alive.config.keys import SETTINGS
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import write_config
from tests.support.configs import EXPERIMENTS

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def warnings(capsys):
    def of(*arguments):
        load_config("model.path=m", *map(str, arguments))
        return [line.removeprefix("Warning: ") for line in capsys.readouterr().err.splitlines()]

    return of


# A setting, what leaves it without effect, and what gives it one.
CASES = [
    ("selfplay.votes=5", "", "r-zero"),
    ("constructor.url=http://host/v1 constructor.model=c", "", "external-constructor"),
    ("constructor.path=c", "external-constructor", "frozen-constructor"),
    ("objective.terms=[solver,distill]", "", "external"),
    ("objective.clip_high=0.5", "", "objective.updates_per_step=2"),
    ("objective.algorithm=cispo", "objective.loss=mine.py:loss", "objective.updates_per_step=2"),
    ("objective.algorithm=cispo", "", "objective.updates_per_step=2"),
    ("objective.distill_weight=2", "", "run.replay=earlier"),
    ("objective.terms=[fcp]", "run.replay=earlier", ""),
    ("objective.entropy_bonus=0.1", "rft", "grpo"),
    ("objective.kl_cap=10", "", "objective.solver_kl=0.1"),
    ("objective.slow_rate=0.5", "", "sdpo-judge"),
    ("selfplay.second_attempts=2", "no-reviewer", ""),
    ("objective.retry_weight=2", "", "selfplay.second_attempts=1"),
    ("objective.reviewer_weight=2", "", "second-attempts"),
    ("objective.terms=[solver,reviewer]", "selfplay.solver_reward=mine.py:reward", ""),
    ("prompts.retry_hint='{critique}'", "eval.heldout_documents=5", "second-attempts"),
    ("objective.max_rounds=2", "", "dapo"),
    ("objective.constructor_kl=0.1", "frozen-constructor", "decoupled-constructor"),
    ("objective.distill_weight=2", "", "teacher.model=t"),
    ("teacher.warmup_steps=5", "", "teacher.model=t"),
    ("prompts.reviewer.reply_start=So", "no-reviewer", ""),
    ("prompts.thinking=true", "prompts.style=plain", ""),
    ("lora.alpha=16", "", "lora.rank=8"),
    ("eval.limit=5", "eval.heldout_documents=5", "eval.benchmarks=[gsm8k]"),
    ("eval.top_p=0.9", "eval.benchmarks=[gsm8k]", "eval.benchmarks=[aime24]"),
    ("data.column=body", "data.sources=[{path: a}]", "data.path=a"),
    ("data.path=a", "run.replay=earlier", ""),
    ("rollout.servers=2", "rollout.urls=[http://host:1]", ""),
    ("rollout.tensor=2", "sft", "rft"),
]


@pytest.mark.parametrize(("setting", "without_effect", "with_effect"), CASES)
def test_it_is_named_only_where_it_has_no_effect(warnings, setting, without_effect, with_effect):
    (line,) = warnings(*setting.split(), *filter(None, [without_effect]))
    assert setting.partition("=")[0] in line.partition(" no effect, since ")[0]
    assert warnings(*setting.split(), *filter(None, [with_effect])) == []


def test_each_cause_gets_one_line(warnings):
    assert warnings("selfplay.votes=5", "selfplay.agreement=[0,1]", "objective.terms=[solver,distill]") == [
        "selfplay.votes, selfplay.agreement have no effect, since selfplay.task is span.",
        "A part of objective.terms has no effect, since the chosen roles give no samples for distill.",
    ]


def test_the_users_own_recipes_count_unless_what_follows_leaves_them_unused(warnings, tmp_path):
    (tmp_path / "base.yaml").write_text("inherits: qwen3-8b\nselfplay: {votes: 5}")
    (mine := tmp_path / "mine.yaml").write_text("inherits: base\nprompts: {reviewer: {stop: [END]}}")
    assert warnings(mine, "no-reviewer") == ["selfplay.votes has no effect, since selfplay.task is span."]
    assert warnings(mine, "r-zero") == []
    assert len(warnings("no-reviewer", mine)) == 2


@pytest.mark.parametrize("model", ["granite-1b-a400m", "qwen3-30b-a3b-base", EXAMPLES / "smollm2-wikipedia.yaml"])
def test_shipped_recipes_and_saved_configs_are_not_the_users(warnings, model, tmp_path):
    for experiment in EXPERIMENTS:
        assert warnings(model, experiment) == [], experiment
    write_config(RunFolder(tmp_path), load_config(str(model), "sft"), {})
    assert warnings(tmp_path / "config.yaml") == []
    assert len(warnings(tmp_path / "config.yaml", "selfplay.votes=5")) == 1


def test_an_evaluation_says_that_greedy_answers_have_no_top_p(alive):
    greedy, sampled = (alive("eval", "m", name, "eval.top_p=0.9", "--dry-run")[2] for name in ("gsm8k", "aime24"))
    assert "eval.top_p has no effect, since evaluation is greedy" in greedy and "no effect" not in sampled


def test_a_dense_model_has_no_use_for_the_routers_settings(capsys):
    config = load_config("model.path=m", "actor.freeze_router=true")
    unused.warn_of_router_settings(config.actor, config.objective)
    assert capsys.readouterr().err == "Warning: actor.freeze_router has no effect, since the model is dense.\n"


def test_every_key_that_a_cause_names_is_a_setting():
    texts = [node.value for node in ast.walk(ast.parse(inspect.getsource(unused))) if isinstance(node, ast.Constant)]
    keys = [text for text in map(str, texts) if "." in text.strip(".") and " " not in text]
    assert len(keys) > 80
    assert [key for key in keys if not unused.matching(SETTINGS, key)] == []
