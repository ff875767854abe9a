import subprocess
import sys
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import OptimizerConfig
from megatron_alive.selfplay.parsing import read_last
from tests.support.configs import EXPERIMENTS, GPU_RECIPES

ROOT = Path(__file__).parents[2]


def problems(*arguments):
    with pytest.raises(UserError) as caught:
        load_config("model.path=m", *arguments)
    return str(caught.value)


def test_without_a_recipe_the_papers_values_apply():
    config = load_config("model.path=m")
    assert (config.selfplay.tasks_per_document, config.selfplay.solutions_per_task) == (8, 16)
    assert (config.optimizer.lr, config.run.steps, config.objective.clips) == (7.5e-7, 2048, (0.2, 0.28))
    assert load_config("model.path=m", "objective.algorithm=gspo").objective.clips == (3e-4, 4e-4)


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_gpu_recipe_measures_itself(recipe):
    config = load_config(recipe)
    assert config.holds_out and config.eval.heldout_share == 0.1 and 0 < config.eval.every < config.run.steps
    assert config.run.patience and config.eval.stop_on_decline


def test_the_papers_experiments_have_its_method_and_the_defaults_ablations_do_not():
    selfplays = {name: load_config("qwen3-8b", name).selfplay for name in EXPERIMENTS}
    with_defaults = {name for name, own in selfplays.items() if own.reviews != "all" or own.replace_repeats}
    assert with_defaults == {"no-reviewer", "shuffled", "guarded", "second-attempts"}


def test_r_zero_needs_no_corpus_although_a_gpu_recipe_holds_documents_out():
    assert not load_config("qwen3-8b", "r-zero").reads_corpus
    assert load_config("qwen3-8b", "r-zero", "data.preset=wikipedia").holds_out


def test_a_recipe_overrides_its_parents_and_the_command_line_overrides_both(tmp_path):
    (tmp_path / "base.yaml").write_text("inherits: quickstart\nrun: {seed: 1, steps: 7}\noptimizer: {lr: 1e-5}")
    (tmp_path / "mine.yaml").write_text("inherits: base.yaml\nrun:\n  seed: 2")
    config = load_config("run.steps=9", str(tmp_path / "mine.yaml"))
    assert (config.run.seed, config.run.steps, config.optimizer.lr, config.prompts.style) == (2, 9, 1e-5, "plain")


@pytest.mark.parametrize("text", ["[MASK]", "2025", "a: b", "${HOME}", "no", "a=b #c"])
def test_text_stays_text(text):
    assert load_config("model.path=m", f"run.dir={text}").run.dir == text


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("selfplay.task_per_document=2", "Did you mean selfplay.tasks_per_document?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr?"),
        ("optimizer.lr=-1", "optimizer.lr is -1: it should be greater than or equal to 0"),
        ("optimizer.lr=.nan", "finite"),
        ("objective.algorithm=ppo", "'grpo', 'gspo' or 'cispo'"),
        ("objective.loss=mine.py", "should be module:function or FILE:FUNCTION."),
        ("eval.masks_by=words", "or one of: random."),
        ("selfplay.top_p=0", "greater than 0"),
        ("selfplay.solutions_per_task=1", "Use at least 2"),
        ("objective.updates_per_step=3", "does not divide selfplay.documents_per_step"),
        ("prompts.solver.template={query} {target}", "uses {target}"),
        ("prompts.fcp.template={query}", "must use {critique}"),
        ("prompts.solver.pattern=x", "exactly one (group)"),
        (
            "rollout.shared_gpus=true",
            "no longer a setting. Leave it out if it is false. Otherwise write rollout.colocate=true",
        ),
        ("run=3", "is a section"),
        ("quickstrat", "The shipped recipes are"),
    ],
)
def test_a_mistake_gets_its_reason(setting, cause):
    assert cause in problems(setting)


def test_a_password_in_a_url_is_refused_without_being_repeated():
    assert "hunter2" not in problems("rollout.urls=[http://me:hunter2@localhost:1]")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("inherits: r.yaml", "circle"), ("run: {}\nrun: {}", "appears twice"), ("- a", "holds a list"), ("a: [", "YAML")],
)
def test_a_bad_recipe_gets_its_reason(tmp_path, content, cause):
    (tmp_path / "r.yaml").write_text(content)
    assert cause in problems(str(tmp_path / "r.yaml"))


def test_the_rate_warms_up_and_then_follows_its_schedule():
    config = OptimizerConfig(lr=1, warmup_steps=2, schedule="cosine")
    assert [config.rate(step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, 1, 0.75, 0.25])


def test_the_reference_is_the_one_that_the_code_generates():
    generated = subprocess.check_output([sys.executable, ROOT / "tools" / "config_reference.py"], text=True)
    assert (ROOT / "docs" / "configuration.md").read_text() == generated, "Run `make docs`."


def test_the_recipe_for_verls_files_reads_both_forms_of_answer():
    config = load_config("qwen3-8b", str(Path(__file__).parents[2] / "examples/verl.yaml"))
    outputs = ["#### Step one\nSo.\n#### 1,200", "It is \\boxed{\\frac{1}{\\sqrt{2}}}.", "\\boxed{1", "####"]
    answers = [read_last(config.prompts.solver.pattern, output) for output in outputs]
    assert answers == ["1,200", "\\frac{1}{\\sqrt{2}}", None, None]
