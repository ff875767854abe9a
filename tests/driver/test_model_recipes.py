"""The shipped model recipes, with their own prompts and settings, on the real vLLM.

Only the model, the sizes and the kernels are overridden. The headline recipe also runs under the usual file limit.
"""

import json
import re
from functools import partial

import pytest
import torch

from megatron_alive import load_config
from megatron_alive.config.benchmarks import TABLE_1
from tests.evaluation.test_scoring import ROWS, write_rows
from tests.support import reference
from tests.support.command import ALIVE, read_lines, run_command
from tests.support.configs import GPU_RECIPES, MODELS
from tests.support.harmony import save_harmony_player
from tests.support.models import largest_difference, load_model, save_player, stored_tensors
from tests.support.ranks import GPUS, actor_config, export, fork_the_drivers_ranks, layout, ranks, train_steps

pytestmark = pytest.mark.usefixtures("forked_servers")

HEADLINE = "qwen3-30b-a3b-base"
HYBRID = "qwen3.5-35b-a3b-base"
# With the sizes that each takes here. Between them they keep every kind of parallelism, at 2.
SMALLER = {
    HEADLINE: ["parallel.data=2", "parallel.expert=2", "rollout.servers=2", "rollout.tensor=1"],
    "qwen3-30b-a3b-base-lagging": ["parallel.data=1", "parallel.expert=1", "rollout.servers=1", "rollout.tensor=1"],
    HYBRID: ["parallel.data=1", "parallel.expert=1", "rollout.servers=1", "rollout.tensor=1"],
    "gpt-oss-20b": [
        "parallel.data=1",
        "parallel.tensor=2",
        "parallel.expert=2",
        "rollout.servers=1",
        "rollout.tensor=1",
    ],
    "qwen3-30b-a3b-instruct-80gb": ["parallel.data=1", "parallel.expert=1", "rollout.servers=1", "rollout.tensor=1"],
    "qwen2.5-7b": ["parallel.data=1", "rollout.servers=1", "rollout.tensor=2"],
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


def fixed_texts(prompts):
    """Each becomes one token. Any other token is a byte, and attention over thousands of those would take minutes."""
    roles = prompts.constructor, prompts.solver, prompts.reviewer
    texts = [text for role in (*roles, prompts.fcp) for text in re.split(r"\{\w+\}", role.template)]
    texts += [text for role in roles for example in role.examples for text in (example.reply, *example.fields.values())]
    return sorted({text.strip() for text in texts if len(text.strip()) > 30})


def train_and_resume(alive, folder, recipe, *settings, **sizes):
    """Two steps, with a benchmark before and after. Returns the run's folder and its metrics."""
    config = load_config(recipe)
    family = MODELS[config.model.path][0]["model_type"]
    if family == "gpt_oss":
        model = save_harmony_player(folder / "model", **sizes)
    else:
        ends_turns = config.prompts.style != "plain"
        model = save_player(folder / "model", family, ends_turns, fixed_texts(config.prompts), **sizes)
    sums = write_rows(folder / "sums.jsonl", [{"question": f"{n} - {n - 1}?", "answer": "1"} for n in range(16)])
    command = ["train", recipe, "model.path=model", "actor.kernels=auto", "rollout.cpu_cache_gb=1", *SMALLER[recipe]]
    command += ["eval.benchmarks=[gsm8k]", f"eval.data={{gsm8k: {sums}}}", "eval.max_tokens=32"]
    command += ["optimizer.offload=false"]  # That needs a GPU, so the last test runs it on the simulated one.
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


def score_table_1(alive, folder, run):
    """Against the model that it started from. Returns the outputs."""
    data = [f"--data={name}={write_rows(folder / f'{name}.jsonl', [ROWS[name][0]] * 8)}" for name in TABLE_1]
    sizes = "eval.limit=8", "eval.samples=2", "eval.max_tokens=64", "rollout.cpu_cache_gb=1"
    output = alive("eval", run, "table1", "--base", "model", "--out", "scores", *data, *sizes)
    results = json.loads((folder / "scores/results.json").read_text())["results"]
    assert list(results) == list(TABLE_1) and "| difference" in output
    assert all(result.keys() == {"base", "model", "difference", "both_answered"} for result in results.values())
    assert results["gsm8k"]["model"]["unanswered"] < 1
    return [answer["output"] for path in folder.glob("scores/*/*.jsonl") for answer in read_lines(path)]


def write_articles(path):
    """In the form of Wikipedia's: a title, and paragraphs that together are several documents long.

    Every sentence has both words that the model hides, so all its tasks are valid.
    """

    def paragraph(year):
        return " ".join(f"In {year} the tide — {height} m of water — rose again." for height in range(3))

    texts = ["\n\n".join(map(paragraph, range(first, first + 4))) for first in range(1800, 1900, 4)]
    return write_rows(path, [{"title": f"Flood {number}", "text": text} for number, text in enumerate(texts)])


@pytest.mark.slow
def test_the_headline_run_at_1024_solutions_a_step_and_its_table_1(tmp_path):
    corpus = f"data.path={write_articles(tmp_path / 'articles.jsonl')}", "data.max_tokens=64"
    corpus += ("eval.heldout_documents=0",)  # The other recipes score theirs.
    alive = partial(alive_with_1024_files, tmp_path)
    run, metrics = train_and_resume(alive, tmp_path, HEADLINE, *corpus, num_attention_heads=2, num_key_value_heads=1)
    solutions = [
        sum(len(task["solutions"]) for episode in read_lines(path) for task in episode["tasks"])
        for path in run.glob("episodes/*")
    ]
    assert max(solutions) == 1024
    assert all("clipped/update_4" in line for line in metrics)

    outputs = score_table_1(alive, tmp_path, run)
    # The last of a base model's six stop texts, which the server is not told.
    stopped = [output for output in outputs if "\nUser:" in output]
    assert stopped and all(output.index("\nUser:") == len(output) - len("\nUser:") for output in stopped)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [recipe for recipe in SMALLER if recipe != HEADLINE])
def test_a_recipe_trains_and_resumes(alive, tmp_path, monkeypatch, recipe):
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
    if recipe == "qwen3-30b-a3b-instruct-80gb":  # Only the prompts' style changes how a model is scored.
        outputs = score_table_1(succeeding, tmp_path, run)
        assert any("\\boxed{1}" in output for output in outputs)


@pytest.mark.slow
@pytest.mark.gpu_path
def test_adam_on_the_host_trains_a_delta_nets_float32_weights_through_turns_and_a_save(tiny, tmp_path):
    """The hybrid recipe needs this. Only its weights are of two dtypes, which Megatron keeps in separate buffers."""
    model, rate = tiny("qwen3_5_moe_text", dtype=torch.bfloat16), 1e-4
    steps = reference.write_steps(tmp_path, [reference.make_samples(seed, documents=2) for seed in range(2)])

    def decays(folder):
        return torch.cat([tensor for name, tensor in sorted(stored_tensors(folder).items()) if "A_log" in name]).float()

    def train(offload):
        settings = "model.dtype=bfloat16", f"optimizer.lr={rate}", f"optimizer.offload={offload}"
        saved = tmp_path / f"saved-{offload}"
        saved.mkdir()
        with ranks(actor_config(model, *settings, *layout(data=2, expert=2)), simulated_gpu=not GPUS) as actor:
            train_steps(actor, steps, [1])
            actor.ranks.offload(keep_weights=False)
            updates = actor.ranks.save(saved, True)
            actor.ranks.reload()
            train_steps(actor, steps, [1])
            actor.ranks.load(saved, updates)
            train_steps(actor, steps, [2])
            return decays(export(actor, tmp_path / f"hf-{offload}")) - decays(model)

    on_the_gpu, on_the_host = train(False), train(True)
    assert on_the_gpu.abs().max() > rate  # Adam moves a weight by about so much in each step.
    torch.testing.assert_close(on_the_host, on_the_gpu, rtol=0, atol=rate / 10)
