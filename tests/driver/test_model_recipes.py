"""The shipped model recipes, with their own prompts and settings, on the real vLLM.

Only the model, the sizes and the kernels are overridden. The headline recipe also runs under the usual file limit.
"""

import json
from functools import partial
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.config.benchmarks import TABLE_1
from tests.evaluation.test_scoring import ROWS, SHARED, write_rows
from tests.support.command import ALIVE, read_lines, run_command
from tests.support.configs import GPU_RECIPES, MODELS
from tests.support.models import largest_difference, load_model, save_player
from tests.support.ranks import fork_the_drivers_ranks

HEADLINE = "qwen3-30b-a3b-base"
# With the sizes that each takes here. Between them they keep every kind of parallelism, at 2.
SMALLER = {
    HEADLINE: ["parallel.data=2", "parallel.expert=2", "rollout.servers=2", "rollout.tensor=1"],
    "qwen3-30b-a3b-base-lagging": ["parallel.data=1", "parallel.expert=1", "rollout.servers=1", "rollout.tensor=1"],
    "qwen3-30b-a3b-base-1node": [
        "parallel.data=1",
        "parallel.tensor=2",
        "parallel.expert=2",
        "rollout.servers=1",
        "rollout.tensor=1",
    ],
    "qwen3-30b-a3b-instruct-80gb": ["parallel.data=1", "parallel.expert=1", "rollout.servers=1", "rollout.tensor=1"],
    "qwen2.5-7b": ["parallel.data=1", "rollout.servers=1"],
    "1x80gb": [],
}
FEW = ["selfplay.documents_per_step=4", "selfplay.tasks_per_document=4", "selfplay.solutions_per_task=4"]


def paths(config):
    """The choices in a config that lead through other code."""
    parallel, rollout = config.parallel, config.rollout
    choices = {
        "algorithm": config.objective.algorithm,
        "several updates": config.objective.updates_per_step > 1,
        "style": config.prompts.style,
        "thinking": config.prompts.thinking,
        "shared GPUs": rollout.shared_gpus,
        "colocated": rollout.colocate,
        "lagging": rollout.max_staleness > 0,
        "offload": config.optimizer.offload,
        "TP": parallel.tensor > 1,
        "PP": parallel.pipeline > 1,
        "EP": parallel.expert > 1,
        "DP": parallel.data > 1,
        "the servers' TP": rollout.tensor > 1,
        "family": MODELS[config.model.path][0]["model_type"],
    }
    return set(choices.items())


def test_between_them_these_take_every_path_of_a_gpu_recipe():
    taken = set().union(*(paths(load_config(recipe, *sizes)) for recipe, sizes in SMALLER.items()))
    for recipe in GPU_RECIPES:
        assert paths(load_config(recipe)) <= taken, recipe


def alive_with_1024_files(folder, *arguments):
    return run_command(folder, "-c", 'ulimit -n 1024 && exec "$@"', "sh", ALIVE, *arguments, program="sh")


def train_and_resume(alive, folder, recipe, *settings):
    """Two steps, with a benchmark before and after. Returns the run's folder and its metrics."""
    config = load_config(recipe)
    family = MODELS[config.model.path][0]["model_type"]
    # Any other token is a byte, which would make the examples four times as long as they are for a real model.
    roles = config.prompts.constructor, config.prompts.solver, config.prompts.reviewer
    examples = [example.reply for role in roles for example in role.examples]
    model = save_player(folder / "model", family, config.prompts.style != "plain", long_tokens=examples)
    sums = write_rows(folder / "sums.jsonl", [{"question": f"{n} - {n - 1}?", "answer": "1"} for n in range(16)])
    command = ["train", recipe, "model.path=model", "actor.kernels=auto", "rollout.cpu_cache_gb=1", *SMALLER[recipe]]
    command += ["eval.benchmarks=[gsm8k]", f"eval.data={{gsm8k: {sums}}}", "eval.max_tokens=32"]
    command += ["selfplay.reviews=all", *settings]  # A random reviewer would earn no trust.
    alive(*command, "run.steps=1")
    output = alive(*command, f"run.steps={2 + config.rollout.max_staleness}")
    assert "Resuming after step 1" in output and "Lost the server" not in output

    run = folder / config.run.dir
    metrics = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics[:2]] == [1, 2]
    assert (
        min(1, config.rollout.max_staleness)
        <= max(line["staleness"] for line in metrics)
        <= config.rollout.max_staleness
    )
    for line in metrics:
        assert all(line[f"trained/{term}"] > 0 for term in ("constructor", "solver", "fcp")), line
        assert line["grad_norm"] > 0 and line["logprob_gap"] < 0.05  # Logits near 8 round by up to 0.03 in bf16.
    assert largest_difference(load_model(model), load_model(run / "hf")) > 0
    scores = [score for score in read_lines(run / "evaluations.jsonl") if score["name"] == "gsm8k"]
    assert [(score["step"], score["questions"]) for score in scores] == [(0, 16), (1, 16), (len(metrics), 16)]
    return run, metrics


def score_table_1(alive, folder, run, files):
    """Against the model that it started from. Returns the outputs."""
    data = [f"--data={name}={files[name]}" for name in TABLE_1]
    sizes = "eval.limit=8", "eval.samples=2", "eval.max_tokens=64", "rollout.cpu_cache_gb=1"
    output = alive("eval", run, "table1", "--base", "model", "--out", "scores", *data, *sizes)
    results = json.loads((folder / "scores/results.json").read_text())["results"]
    assert list(results) == list(TABLE_1) and "| difference" in output
    assert all(result.keys() == {"base", "model", "difference"} for result in results.values())
    assert results["gsm8k"]["model"]["unanswered"] < 1
    return [answer["output"] for path in folder.glob("scores/*/*.jsonl") for answer in read_lines(path)]


def model_written_benchmarks(folder):
    rows = {
        "gsm8k": {"question": "2 - 1?", "answer": "1"},
        "math500": {"problem": "2 - 1?", "answer": "1"},
        "mmlu-pro": {"question": "Which?", "options": ["x", "y"], "answer": "A"},
        "bbeh": {"input": "2 - 1?", "target": "1"},
        **{name: ROWS[name][0] for name in ("aime24", "supergpqa")},
    }
    return {name: write_rows(folder / f"{name}.jsonl", [row] * 4) for name, row in rows.items()}


@pytest.mark.slow
def test_the_headline_run_at_1024_solutions_a_step_and_its_table_1(shared_data, tmp_path):
    # At this length, every document of step 1 has both words that the model hides, so all its tasks are valid.
    corpus = f"data.path={shared_data / 'wikipedia/articles.jsonl'}", "data.max_tokens=448"
    corpus += ("eval.heldout_documents=0",)  # which would change that step's documents
    alive = partial(alive_with_1024_files, tmp_path)
    run, metrics = train_and_resume(alive, tmp_path, HEADLINE, *corpus)
    solutions = [
        sum(len(task["solutions"]) for episode in read_lines(path) for task in episode["tasks"])
        for path in run.glob("episodes/*")
    ]
    assert max(solutions) == 1024
    assert all("clipped/update_4" in line for line in metrics)

    real = {name: shared_data / f"{file}.jsonl" for name, (file, *_) in SHARED.items()}
    outputs = score_table_1(alive, tmp_path, run, model_written_benchmarks(tmp_path) | real)
    # The last of a base model's six stop texts, which the server is not told.
    stopped = [output for output in outputs if "\nUser:" in output]
    assert stopped and all(output.index("\nUser:") == len(output) - len("\nUser:") for output in stopped)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALLER)
def test_a_recipe_trains_and_resumes(alive, tmp_path, monkeypatch, recipe):
    if recipe == HEADLINE and (Path(__file__).parents[3] / "shared" / "data").is_dir():
        pytest.skip("the test above runs it at its full size")
    fork_the_drivers_ranks(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def succeeding(*arguments):
        status, output, errors = alive(*arguments)
        assert status == 0, errors
        return output + errors

    # Every document has both words that the model hides. Asked greedily, it goes on to its limit.
    rows = [{"text": f"On day {number} the tide rose over a wall of stones."} for number in range(48)]
    corpus = f"data.path={write_rows(tmp_path / 'corpus.jsonl', rows)}", "data.max_tokens=128"
    run, _ = train_and_resume(succeeding, tmp_path, recipe, *corpus, "prompts.solver.max_tokens=64", *FEW)
    scores = [score for score in read_lines(run / "evaluations.jsonl") if score["name"] == "heldout"]
    assert len(scores) == 3 and 0 < scores[0]["questions"] <= 4 * 4  # A tenth of the 48 documents is held out.
    assert load_model(run / "best").num_parameters() == load_model(run / "hf").num_parameters()
    if recipe in (HEADLINE, "qwen3-30b-a3b-instruct-80gb"):  # Only the prompts' style changes how a model is scored.
        outputs = score_table_1(succeeding, tmp_path, run, model_written_benchmarks(tmp_path))
        assert any("\\boxed{1}" in output for output in outputs)
