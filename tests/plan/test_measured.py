"""A plan's work against what self-play really does, and the lengths that a play leaves for later plans."""

import itertools
import json
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.corpus.document import Document
from megatron_alive.plan.lengths import End, Lengths
from megatron_alive.plan.measured import keep, recall
from megatron_alive.plan.price import run_price
from megatron_alive.plan.workload import run_workload
from megatron_alive.rollout.api import Served
from megatron_alive.standalone.play import _as_played
from megatron_alive.standalone.serving import NamedModel
from megatron_alive.text.tokenizer import Tokenizer
from tests.plan.conftest import APART
from tests.support.command import babble, read_lines, run_command
from tests.support.endpoint import chat_api, completion
from tests.support.models import save_tokenizer
from tests.support.ranks import fork_the_drivers_ranks
from tests.support.scripted import play_step

BACKBONE = "qwen3-4b", *APART, "data.preset=wikipedia", "teacher.model=stand-in"
PLAYED = {
    "documents": 2, "length/constructor": 80, "length/solver": 200, "length/reviewer": 100, "length/query": 1200,
    "rate/invalid": 0.25, "tokens/longest/constructor": 200, "tokens/longest/solver": 500,
    "tokens/longest/reviewer": 250,
}  # fmt: skip
TAUGHT = PLAYED | {
    "teacher/requests": 100, "teacher/tokens": 120_000, "teacher/output_tokens": 50_000, "teacher/seconds": 2000,
}  # fmt: skip


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_alive.plan.measured.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache/measured"


def played(*settings, metrics=PLAYED, **changes):
    keep(load_config(*BACKBONE, *settings), [metrics | changes], "alive play")


def price(*settings):
    return run_price(load_config(*BACKBONE, *settings))


@pytest.mark.parametrize(
    ("recipe", "step"),
    [
        *itertools.product(["paper", "external", "r-zero", "only-reviewer"], [1, 262]),
        *itertools.product(["grpo", "fcp", "sdpo-judge", "random-masking", "only-constructor", "only-solver"], [262]),
        *itertools.product(["frozen-constructor", "external-constructor", "pretrainzero", "rft"], [262]),
        ("external teacher.reviews_per_step=6", 262),
        ("paper teacher.reviews_per_step=6", 1),
    ],
)
def test_each_experiment_is_charged_for_what_its_step_generates_and_trains(tmp_path, recipe, step):
    """Every task is valid, and every other solution is right. All outputs are as long as their limit."""
    tokenizer, filler = Tokenizer(save_tokenizer(tmp_path)), "so " * 200
    limit, answers, prompts = len(tokenizer.encode(filler + "<a>")), itertools.cycle("ab"), []
    document = Document(" ".join("abcdefghijklmnopqrstu"), question="z " * 20, solution="So.", answer="a")

    def script(prompt):
        prompts.append(prompt)
        return f"{filler}<{'1' if 'Judge' in prompt else next(answers) if 'Fill' in prompt else 'a'}>"

    settings = [*recipe.split(), "selfplay.documents_per_step=2", "selfplay.tasks_per_document=2"]
    settings += ["selfplay.solutions_per_task=4", "plan.response_share=1", "teacher.model=stand-in"]
    settings += [f"data.max_tokens={len(tokenizer.encode(document.text))}", "prompts.fcp.template={query} {critique}"]
    templates = {"constructor": "Pick" if recipe == "r-zero" else "Pick {document}", "solver": "Fill {query}"}
    for role, template in (templates | {"reviewer": "Judge {query} {solution} {target}"}).items():
        settings += [
            f"prompts.{role}.{own}" for own in (f"template={template}", "pattern=<(.)>", f"max_tokens={limit + 4}")
        ]
    config = load_config("model.path=unused", *settings)
    real = play_step(tokenizer, script, *settings, documents=[document] * config.selfplay.records_per_step, step=step)

    def planned(end):
        workload = run_workload(
            config.model_copy(update={"run": config.run.model_copy(update={"steps": step})}),
            Lengths(config.plan, end=end),
        )
        ((last, _),) = workload.steps_after(step - 1)
        return last

    middle = planned(End.MIDDLE)
    assert middle.tokens.generations == len(real.requests)
    assert middle.tokens.sampled == pytest.approx(real.metrics["tokens/generated"], rel=0.03)
    assert sum(calls.count for calls in middle.calls) == len(prompts) - len(real.requests)
    trained = sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in real.samples)
    assert planned(End.LOW).tokens.trained_unshared < 1.1 * trained < 1.2 * middle.tokens.trained_unshared
    if recipe not in ("r-zero", "rft", "pretrainzero"):  # These train on what passes a filter, or on short problems.
        assert middle.tokens.trained_unshared == pytest.approx(trained, rel=0.1)


def test_the_range_narrows_with_the_documents_that_were_played_but_never_to_a_point(cache):
    widths = []
    for documents in (0, 2, 16, 10_000):
        if documents:
            played(documents=documents)
        least, most = price("no-reviewer").hours
        widths.append(most / least)
    assert widths == sorted(widths, reverse=True) and widths[1] > 2 * widths[-1] > 2 * 2 / 0.7
    played(documents=2)
    assert "10,000 document(s)" in price("no-reviewer").basis[0]


def test_one_play_serves_a_backbones_rows_whatever_their_layout_batch_and_seed(cache):
    played("paper", "selfplay.reviewer=teacher", metrics=TAUGHT)
    other = "run.seed=3", "run.dir=other", "selfplay.documents_per_step=4", "rollout.tensor=2", "optimizer.lr=1"
    for row in ("paper", "external", "random-masking", "pretrainzero", "frozen-constructor"):
        assert "guess" not in str(price(row, *other).basis)
    external = price("external")
    assert (external.teacher.prompt_tokens, external.teacher.output_tokens) == (700 * 2**21, 500 * 2**21)
    assert "25 tokens a second, as alive play measured" in external.basis[-1]
    assert "of other tasks, which widens" in price("grpo").basis[0]
    assert "the constructor are guessed" in price("r-zero").basis[0]


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("model.path=Qwen/Qwen3-8B-Base", "constructor solver reviewer teacher"),
        ("data.preset=big-math", "constructor solver reviewer teacher"),
        ("data.max_tokens=512", "constructor solver reviewer teacher"),
        ("prompts.thinking=true", "constructor solver reviewer teacher"),
        ("prompts.system=Be brief.", "constructor solver reviewer teacher"),
        ("selfplay.temperature=0.5", "constructor solver reviewer teacher"),
        ("prompts.solver.max_tokens=4096", "solver reviewer teacher"),
        ("prompts.solver.template=Fill {query}", "solver reviewer teacher"),
        ("selfplay.feedback=Good.", "solver reviewer teacher"),
        ("prompts.constructor.max_tokens=99", "constructor"),
        ("prompts.reviewer.max_tokens=99", "reviewer"),
        ("teacher.model=another", "teacher"),
        ("teacher.options={reasoning_effort: high}", "teacher"),
    ],
)
def test_lengths_that_other_settings_gave_are_not_used(cache, change, lost):
    played()
    played(metrics=TAUGHT)
    assert set(recall(load_config(*BACKBONE))) - set(recall(load_config(*BACKBONE, change))) == set(lost.split())


@pytest.mark.parametrize("changed", ["model/model.safetensors", "corpus/deep/a.txt"])
def test_nor_are_those_of_files_that_have_changed(cache, tmp_path, monkeypatch, changed):
    monkeypatch.chdir(tmp_path)
    Path(changed).parent.mkdir(parents=True)
    Path(changed).write_text("old")
    keep(load_config("model.path=model", "data.path=corpus"), [PLAYED], "alive play")
    key = "model.path" if changed.startswith("model") else "data.path"
    config = load_config("model.path=model", "data.path=corpus", f"{key}={tmp_path / changed.split('/')[0]}")
    assert recall(config)
    Path(changed).write_text("new")
    assert not recall(config)


def test_what_the_user_states_comes_first(cache):
    stated = "external", "plan.response_share=0.3", "plan.teacher_tokens_per_second=70"
    before = price(*stated)
    played(metrics=TAUGHT)
    assert price(*stated) == before


def test_one_output_that_runs_on_to_its_limit_holds_a_step_up(cache):
    played()
    short = price("no-reviewer").expected_hours
    played(**{"tokens/longest/solver": 2048})
    assert price("no-reviewer").expected_hours > 1.3 * short


def test_a_damaged_or_unwritable_cache_ends_nothing(cache, capsys):
    unmeasured = price()
    played()
    for file, content in zip(sorted(cache.iterdir()), ["{", "[]", '{"tokens": NaN}'], strict=True):
        file.write_text(content)
    assert price() == unmeasured
    cache.rename(cache.with_name("aside"))
    cache.write_text("")
    played()
    assert "could not be kept" in capsys.readouterr().err and price() == unmeasured


def test_a_play_on_a_running_server_counts_for_the_weights_that_it_holds(tmp_path):
    config = load_config("model.path=owner/name", "rollout.urls=[http://127.0.0.1:1]")

    def counted_for(path, published=""):
        named = NamedModel("", tmp_path, "", None, Served("", str(path), 1024, published, {}))
        found = _as_played(config, resolve(config).models, [named])
        return found and found.model.path

    assert counted_for(tmp_path) == "owner/name"
    assert counted_for("another/model") == "another/model"
    assert counted_for(tmp_path, published="7") is None


@pytest.fixture
def live(tiny, tmp_path, monkeypatch, forked_servers):
    """A teacher that reports a token for each character of a message, and thinks for 40 of its 50."""

    def answer(message):
        status, headers, body = completion(f"The second step is wrong.\n{len(message) % 2}")
        usage = {"prompt_tokens": len(message), "completion_tokens": 10, "total_tokens": len(message) + 50}
        return status, headers, body | {"usage": usage}

    monkeypatch.chdir(tmp_path)
    with chat_api(answer) as api:
        api.settings = [*babble(tmp_path, tiny("qwen3", babbles=True)), "run.dir=run", "teacher.warmup_steps=2"]
        api.settings += [f"teacher.url={api.url}", "teacher.model=stand-in", "run.steps=3"]
        yield api


@pytest.mark.slow
def test_a_play_foretells_the_calls_and_tokens_of_the_run_that_follows(alive, live, cache, monkeypatch):
    fork_the_drivers_ranks(monkeypatch)
    assert "guessed" in alive("plan", *live.settings)[1]
    status, _, errors = alive("play", *live.settings, "selfplay.reviewer=teacher", "--documents", 4)
    assert status == 0 and not Path("run").exists(), errors
    plan = json.loads(alive("plan", *live.settings, "--json")[1])
    assert "alive play found" in plan["hours_basis"] and "guess" not in plan["hours_basis"]

    live.requests.clear()
    status, _, errors = alive("train", *live.settings)
    assert status == 0, errors
    _probe, *messages = [request.body["messages"][0]["content"] for request in live.requests]
    teacher, metrics = plan["price"]["teacher"], read_lines(Path("run/metrics.jsonl"))
    solutions = 64 * sum(1 - step["rate/invalid"] for step in metrics[:2])
    assert 0.8 * solutions <= len(messages) <= solutions <= teacher["calls"] == 2 * 64
    assert teacher["output_tokens"] == 50 * teacher["calls"]
    assert teacher["prompt_tokens"] / teacher["calls"] == pytest.approx(len("".join(messages)) / len(messages), rel=0.2)
    assert json.loads(alive("plan", *live.settings, "--json")[1])["price"]["teacher"] == teacher


@pytest.mark.extended
def test_a_smoke_test_leaves_its_lengths_and_the_teachers_speed(alive, live, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("cluster.yaml").write_text(f"executor: local\njob_dir: {tmp_path / 'nemo'}")
    run_command(tmp_path, "launch", *live.settings, "--cluster", "cluster.yaml", "--smoke")
    basis = json.loads(alive("plan", *live.settings, "--json")[1])["hours_basis"]
    assert "a smoke test found" in basis and "a smoke test measured" in basis and "guess" not in basis
