"""Each experiment's recipe through the whole loop, on real ranks and two real vLLM servers that the tests share."""

import json
import re
import shutil
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import httpx
import pytest
from pyarrow import Table, parquet

from megatron_alive import load_config
from megatron_alive.base.errors import DiskFullError, Interrupted, ServerError, ServersLost
from megatron_alive.base.key import authorization, run_key
from megatron_alive.base.terminal import printable
from megatron_alive.config.recipes import conf_folder
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.servers import ServerHolds, ServerPool
from megatron_alive.standalone import evaluate
from tests.support import reference
from tests.support.command import Command, babble, free_port, read_lines, wait_for
from tests.support.endpoint import chat_api, completion
from tests.support.models import assert_same_bits, edit_config, largest_difference, load_model
from tests.support.overlap import Events
from tests.support.ranks import fork_the_drivers_ranks

pytestmark = pytest.mark.slow

RUN = Path("run")
PLUGINS = Path(__file__).parents[2] / "examples" / "plugins.py"
REWARDS = PLUGINS.with_name("rewards.py")


@pytest.fixture(scope="module")
def servers(tiny, vllm_python, tmp_path_factory):
    """The second is forked. It has a model of its own, and serves as the teacher or the constructor."""
    folder, ports = tmp_path_factory.mktemp("servers"), [free_port(), free_port()]
    key, urls = {"ALIVE_KEY": run_key(), "OMP_NUM_THREADS": "1"}, [f"http://127.0.0.1:{port}" for port in ports]
    first = [*babble(folder, tiny("qwen3", babbles=True)), "data.max_tokens=160", "--port", ports[0]]
    second = [*babble(folder, tiny("qwen2", babbles=True)), f"rollout.python={vllm_python}", "--port", ports[1]]

    def is_up(url):
        try:
            return httpx.get(f"{url}/health", headers=authorization(), verify=False).is_success
        except httpx.HTTPError:
            return False

    with (
        Command(folder, "serve", *first, environment=key) as a,
        Command(folder, "serve", *second, environment=key) as b,
    ):
        for command, url in zip((a, b), urls, strict=True):
            command.until(lambda url=url: is_up(url), interval=0.5)
        yield SimpleNamespace(policy=urls[0], second=urls[1], second_model=tiny("qwen2", babbles=True))
        assert len(a.processes("VLLM::EngineCore")) == 1
        a.process.kill()
        b.process.terminate()
        a.finish(-signal.SIGKILL)
        b.finish()


@pytest.fixture
def api():
    """Its reviews are model-written. Asked to construct, it names a span."""

    def answer(message):
        return completion("b" if message.startswith("Pick:") else f"The second step is wrong.\n{len(message) % 2}")

    with chat_api(answer) as api:
        api.settings = [f"teacher.url={api.url}", "teacher.model=stand-in"]
        yield api


@pytest.fixture
def train(alive, servers, tiny, tmp_path, monkeypatch):
    fork_the_drivers_ranks(monkeypatch)
    monkeypatch.chdir(tmp_path)
    recipe, *base = babble(tmp_path, tiny("qwen3", babbles=True))
    questions = [
        {"question": f"a b c d {chr(101 + n) * 3}", "solution": f"So {n}.", "answer": "abcd"[n % 4]} for n in range(10)
    ]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    base += [
        f"rollout.urls=[{servers.policy}]", f"constructor.urls=[{servers.second}]", "run.dir=run", "run.steps=1",
        "run.record_samples=true", "run.episodes_kept=99", "checkpoint.every=0", "selfplay.documents_per_step=2",
        f"constructor.path={servers.second_model}",
    ]  # fmt: skip

    def run(*settings, command=("train",), status=0):
        found, output, errors = alive(*command, recipe, *base, *settings)
        assert found == status, errors
        return output + errors

    return run


def step(number=1):
    episodes = read_lines(RUN / f"episodes/step_{number:06}.jsonl")
    tasks = [task for episode in episodes for task in episode["tasks"]]
    solutions = [solution for task in tasks for solution in task["solutions"]]
    samples = read_lines(RUN / f"samples/step_{number:06}.jsonl")
    return SimpleNamespace(
        episodes=episodes,
        tasks=tasks,
        solutions=solutions,
        samples=samples,
        terms={sample["term"] for sample in samples},
        authors={task["author"] for task in tasks},
        reviewers={solution["reviewer"] for solution in solutions},
        metrics=read_lines(RUN / "metrics.jsonl")[number - 1],
    )


def test_a_warm_up_with_a_real_second_model_as_the_teacher(train, servers):
    """First, while the second server still has its own weights."""
    teacher = [
        f"teacher.url={servers.second}/v1",
        f"teacher.model={servers.second_model}",
        "teacher.key_variable=ALIVE_KEY",
    ]
    settings = [
        "teacher.max_tokens=14",
        "teacher.temperature=0.7",
        "prompts.reviewer.pattern=(?s)([01])",
        "optimizer.lr=3e-3",
    ]
    # Nudges a random model to write 0 or 1, and end. Without the seed, all of a step's reviews are at times cut off.
    digits = "teacher.options={seed: 0, logit_bias: {15: 2, 16: 2, 256: 4}}"
    train(
        *teacher,
        *settings,
        digits,
        "teacher.warmup_steps=6",
        "run.steps=7",
        "selfplay.constructor=random",
        "selfplay.random_words=1",
    )
    losses = [step(number).metrics["loss/distill"] for number in range(1, 7)]
    assert max(losses[-2:]) < 0.9 * losses[0]
    assert all(step(number).metrics["teacher/tokens"] > 0 for number in range(1, 7))
    assert (step(6).reviewers, step(7).reviewers) == ({"teacher"}, {"policy"})
    assert not any(run_key().encode() in path.read_bytes() for path in RUN.rglob("*") if path.is_file())


MANY_RETRIES = "prompts.retry_hint=' after {critique}'", "selfplay.second_attempts=12", "prompts.solver.max_tokens=96"
# Who constructs, who reviews, and the terms that train.
RECIPES = {
    "paper": ("policy", "policy", {"constructor", "solver", "fcp"}),
    "external": ("policy", "teacher", {"constructor", "solver", "fcp"}),
    "dapo": ("policy", "policy", {"constructor", "solver", "fcp"}),
    "random-masking": ("program", None, {"solver"}),
    "no-reviewer": ("policy", None, {"constructor", "solver"}),
    "no-constructor": ("data", "policy", {"solver", "fcp"}),
    "grpo": ("data", None, {"solver"}),
    "fcp": ("data", "policy", {"fcp"}),
    "rft": ("data", None, {"sft"}),
    "sft": ("data", None, {"sft"}),
    "shuffled": ("policy", "policy", {"constructor", "solver"}),
    "shuffled-reviews": ("policy", "policy", {"constructor", "solver", "fcp"}),
    "guarded": ("policy", "policy", {"constructor", "solver", "fcp"}),
    "second-attempts": ("policy", "policy", {"constructor", "solver", "fcp", "retry", "reviewer"}),
    "pretrainzero": ("policy", None, {"constructor", "solver"}),
    "sdpo-judge": ("data", "teacher", {"sdpo"}),
    "fcp-bootstrap": ("data", "policy", {"fcp"}),
    "only-constructor": ("policy", None, {"constructor"}),
    "only-solver": ("policy", "policy", {"solver", "fcp"}),
    "only-reviewer": ("policy", "teacher", {"distill"}),
    "frozen-constructor": ("frozen", "policy", {"solver", "fcp"}),
    "external-constructor": ("external", "policy", {"solver", "fcp"}),
    "decoupled-constructor": ("decoupled", "policy", {"constructor", "solver", "fcp"}),
}


def generations(url):
    lines = httpx.get(f"{url}/metrics", headers=authorization()).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total"))


def test_every_recipe_is_in_that_table():
    assert {path.stem for path in (conf_folder() / "experiments").glob("*.yaml")} == {*RECIPES, "r-zero"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_sets_each_recipe_apart(train, api, servers, recipe):
    before = generations(servers.second)
    external = [f"constructor.url={api.url}", "constructor.model=stand-in"]
    train(
        recipe,
        *api.settings,
        *external,
        "teacher.warmup_steps=0",
        "selfplay.random_words=1",
        "selfplay.documents_per_step=4",
        "selfplay.solutions_per_task=12",  # FCP takes only the few that end.
        *((*MANY_RETRIES, "selfplay.documents_per_step=8") if recipe == "second-attempts" else ()),
    )
    author, reviewer, terms = RECIPES[recipe]
    played = step()
    assert (played.authors, played.reviewers, played.terms) == ({author}, {reviewer}, terms)
    assert {
        key.removeprefix("trained/") for key, count in played.metrics.items() if "trained/" in key and count
    } == terms
    assert bool(api.requests) == (reviewer == "teacher" or author == "external")
    assert generations(servers.second) - before == 16 * (author in ("frozen", "decoupled"))
    if reviewer is None:
        assert all(solution["reward"] == solution["match"] for solution in played.solutions)
    if author == "data":
        assert len(played.tasks) == len(played.episodes) == 16
        assert all(task["query"].endswith("\n\nAnswer: _") and task["target"] in "abcd" for task in played.tasks)
    if recipe == "rft":
        assert 0 < len(played.samples) == sum(s["match"] for s in played.solutions) < len(played.solutions)
    if recipe == "sft":
        assert played.metrics["tokens/generated"] == 0
        assert all(s["text"] == f"So {s['text'][3]}.\n<answer>{s['answer']}</answer>" for s in played.solutions)
        assert all(sample["response_ids"][-1] == 258 for sample in played.samples)


def test_dapo_drops_flat_groups_and_plays_more_documents_up_to_its_cap(train):
    train("dapo", "run.steps=2", "objective.max_rounds=3")
    first = step()
    solver = [sample for sample in first.samples if sample["term"] == "solver"]
    assert 2 < len(first.episodes) <= 6
    assert len(solver) >= 2 * 4 * 4 or len(first.episodes) == 6
    assert 0 < len(solver) < len(first.solutions)
    assert all(any(sample["advantage"] for sample in solver[start : start + 4]) for start in range(0, len(solver), 4))
    played = [episode["document"] for number in (1, 2) for episode in step(number).episodes]
    assert len(set(played[:10])) == len(played[:10])


def test_a_decoupled_constructor_learns_alone_and_resumes_with_the_policy(train, servers):
    settings = "decoupled-constructor", "checkpoint.every=1", "selfplay.documents_per_step=4"
    train(*settings)
    assert "Resuming after step 1" in train(*settings, "run.steps=2")
    assert step(2).metrics["constructor/logprob_gap"] < 1e-3
    assert step(2).metrics["constructor/grad_norm"] > 0
    assert largest_difference(load_model(RUN / "constructor/hf"), load_model(servers.second_model)) > 1e-3

    # Replayed, and without any construction, the policy comes to the same weights.
    shutil.copytree(RUN / "samples", "rest/samples")
    for path in Path("rest/samples").iterdir():
        path.write_text("".join(json.dumps(line) + "\n" for line in read_lines(path) if line["term"] != "constructor"))
    train("run.replay=rest", "run.dir=policy-alone", "run.steps=2")
    train("decoupled-constructor", "run.replay=run", "run.dir=both", "run.steps=2")
    assert_same_bits(RUN / "hf", Path("policy-alone/hf"))
    assert_same_bits(RUN / "constructor/hf", Path("both/constructor/hf"))


def test_r_zero_needs_no_corpus_trains_each_model_in_its_turn_and_resumes(train, servers, tiny):
    # A random model writes no tags, so any two letters count as its problem.
    settings = "r-zero", "data.path=", "prompts.constructor.pattern=([a-z].*?[a-z])", "objective.turns=[2, 1]"
    train(*settings, "checkpoint.every=1", "run.steps=2")
    assert largest_difference(load_model(RUN / "hf"), load_model(tiny("qwen3", babbles=True))) == 0
    assert largest_difference(load_model(RUN / "constructor/hf"), load_model(servers.second_model)) > 1e-3
    shutil.copytree(RUN / "constructor/hf", "challenger")

    assert "Resuming after step 2" in train(*settings, "checkpoint.every=1", "run.steps=3")
    assert_same_bits(Path("challenger"), RUN / "constructor/hf")
    assert largest_difference(load_model(RUN / "hf"), load_model(tiny("qwen3", babbles=True))) > 1e-4
    assert [step(number).terms for number in (1, 2, 3)] == [{"constructor"}, {"constructor"}, {"solver"}]
    assert all(step(number).metrics["logprob_gap"] < 1e-3 for number in (1, 2, 3))
    for task in (task for task in step(3).tasks if not task["invalid"]):
        votes = [vote.lower() for vote in task["votes"] if vote]
        assert votes.count(task["target"].lower()) == max(map(votes.count, votes)) == round(10 * task["agreement"])
        assert bool(task["solutions"]) == (0.3 <= task["agreement"] <= 0.8)
    assert "Invent a new mathematical problem" in train(*settings, "--documents", 1, command=("play",))


def test_a_users_task_source_and_matcher(train, tmp_path):
    Path("corpus.jsonl").write_text(json.dumps({"text": "One ends in b. And then c!"}))
    Path("lenient.py").write_text("async def always(answer, target):\n    return True\n")
    train(f"selfplay.constructor={PLUGINS}:last_word", "selfplay.matcher=lenient:always")
    assert {task["target"] for task in step().tasks} == {"b", "c"}
    assert all(solution["match"] == (solution["answer"] is not None) for solution in step().solutions)
    assert "has no function 'absent'" in train(f"selfplay.matcher={PLUGINS}:absent", status=2)


def test_a_teacher_that_goes_down_costs_no_step_and_hands_over_after_a_resume(train, api):
    settings, working = (
        [*api.settings, "teacher.warmup_steps=2", "run.steps=3", "teacher.patience_seconds=0"],
        api.answer,
    )
    api.answer = lambda message: (503, {}, {}) if read_lines(RUN / "metrics.jsonl") else working(message)
    assert "stays down" in train(*settings, status=1)
    assert [path.name for path in RUN.glob("checkpoints/*")] == ["step_000001"]

    api.answer = working
    assert "Resuming after step 1" in train(*settings)
    assert [(step(n).reviewers, "distill" in step(n).terms) for n in (1, 2, 3)] == [
        ({"teacher"}, True), ({"teacher"}, True), ({"policy"}, False),
    ]  # fmt: skip
    assert step(2).terms == {"distill"}
    assert "teacher/tokens" not in step(3).metrics


def test_a_teacher_with_nothing_readable_to_say_stops_the_run(train, api):
    api.answer = lambda _: completion("It is")
    assert "no readable score" in train(
        "external", *api.settings, "random-masking", "selfplay.reviewer=teacher", status=1
    )
    assert read_lines(RUN / "metrics.jsonl") == []
    api.answer = lambda _: completion("It has recovered.\n1")
    train("external", *api.settings, "random-masking", "selfplay.reviewer=teacher")


def test_a_rationed_teacher_in_a_warm_up_that_trains_all_terms(train, api):
    train("no-constructor", *api.settings, "teacher.reviews_per_step=5", "teacher.warmup_trains=all")
    assert [solution["reviewer"] for solution in step().solutions].count("teacher") == 5
    assert step().reviewers == {"teacher", "policy"}
    assert {"distill", "solver"} <= step().terms


def test_a_warm_up_step_measures_the_gap_on_a_solution_that_it_does_not_train(train, api):
    train(*api.settings, "teacher.warmup_steps=1")
    (metrics,) = read_lines(RUN / "metrics.jsonl")
    assert 0 < metrics["logprob_gap"] < 1e-3 and metrics["trained/solver"] == 0
    assert {sample["term"] for sample in step().samples} == {"distill"}
    assert "past rollout.max_logprob_gap" in train(
        *api.settings, "teacher.warmup_steps=1", "rollout.max_logprob_gap=1e-12", "run.dir=strict", status=1
    )


def test_a_reward_too_large_to_train_on_stops_the_run_which_keeps_its_step(train):
    Path("huge.py").write_text(
        "import os, sys\ndef reward(solution):\n"
        "    return -sys.float_info.max if os.path.getsize('run/metrics.jsonl') else solution.reward\n"
    )
    assert "within ±1e+15" in train("selfplay.solver_reward=huge.py:reward", "run.steps=2", status=2)
    assert (RUN / "checkpoints/step_000001").is_dir()


def test_a_warm_up_in_three_stages(train, api):
    settings = "no-constructor", "teacher.model=stand-in", "teacher.warmup_steps=2", "run.steps=3"

    def stage(name, *more, status=0):
        return train(*settings, *more, command=("warmup", name), status=status)

    assert "alive warmup generate" in stage("train", status=2)
    stage("generate")
    written = (RUN / "warmup/step_000002.jsonl").read_text()
    (RUN / "warmup/step_000002.jsonl").unlink()
    assert "step 1/2" not in stage("generate")
    assert (RUN / "warmup/step_000002.jsonl").read_text() == written
    assert "alive warmup review" in stage("train", status=2)
    assert not api.requests

    # On another machine, which has neither the model nor the corpus.
    elsewhere = [*api.settings, "model.path=absent", "data.path=absent"]
    assert "max_total_tokens" in stage(
        "review", *elsewhere, "teacher.max_total_tokens=50", "teacher.max_requests=1", status=1
    )
    stage("review", *elsewhere)
    asked = [request.body["messages"][0]["content"] for request in api.requests]
    assert len(asked) == len(set(asked))

    assert "buy all of them again" in stage("review", *elsewhere, "teacher.max_tokens=9", status=2)
    train(*settings, *api.settings)  # A plain `alive train` finds the stages too.
    assert len(api.requests) == len(asked)
    assert [step(n).terms - {"fcp"} for n in (1, 2, 3)] == [{"distill"}, {"distill"}, {"solver"}]
    assert len(step(2).samples) == len(written.splitlines())


# At the tests' rate, a step moves the log-probabilities by more than the default allows a lagging sample.
ANY_GAP = "rollout.max_logprob_gap=10"


def assert_lag_within(most, steps):
    """Returns each step's lag, after checking it against the version of every token."""
    lags = []
    for number in range(1, steps + 1):
        played = step(number)
        versions = {v for sample in played.samples for v in sample.get("token_versions", [sample["version"]])}
        assert number - 1 - most <= min(versions) and max(versions) <= number - 1
        assert played.metrics["staleness"] == number - 1 - min(versions)
        lags.append(played.metrics["staleness"])
    return lags


def documents(steps, run=RUN):
    return [[e["document"] for e in read_lines(run / f"episodes/step_{n:06}.jsonl")] for n in range(1, steps + 1)]


@pytest.fixture
def slow_trainer(monkeypatch):
    """Each update waits until the servers have played all that they may, so the lag is the largest allowed."""
    train, start_steps, started = Actor.train, Rollouts._start_steps, []

    def noting(rollouts):
        start_steps(rollouts)
        started[:] = rollouts._started

    def waiting(actor, samples, number):
        wait_for(lambda: all(batch.done() for batch in started))
        return train(actor, samples, number)

    monkeypatch.setattr(Rollouts, "_start_steps", noting)
    monkeypatch.setattr(Actor, "train", waiting)


def test_steps_are_played_during_updates_up_to_the_lag_and_train_as_the_plain_version_does(train, slow_trainer, tiny):
    settings = "run.steps=5", "optimizer.epsilon=1e-5", "selfplay.documents_per_step=4"
    train(*settings, "rollout.max_staleness=2", ANY_GAP)
    assert assert_lag_within(2, 5) == [0, 1, 2, 2, 2]
    # The gap is the evidence that the servers really had the older weights.
    assert step(1).metrics["logprob_gap"] < 1e-4 < step(2).metrics["logprob_gap"]
    assert step(4).metrics["idle/trainer"] < 0.5 and step(4).metrics["staleness/mean"] == 2
    steps = [step(number).samples for number in range(1, 6)]
    plain, _ = reference.train(tiny("qwen3", babbles=True), steps, "gspo", 3e-4, 4e-4, 2, 1e-3, 1e-5, importance=True)
    assert largest_difference(plain, load_model(RUN / "hf")) < 1e-4

    train(*settings, "run.replay=run", "run.dir=replayed")
    assert_same_bits(RUN / "hf", Path("replayed/hf"))
    train(*settings, "run.dir=on-policy")
    assert documents(5) == documents(5, Path("on-policy"))


def test_second_attempts_and_reviews_train_as_the_plain_version_does_with_a_lag_and_a_resume(train, slow_trainer, tiny):
    settings = ["second-attempts", "optimizer.epsilon=1e-5", "selfplay.documents_per_step=4", "checkpoint.every=2"]
    settings += ["selfplay.solutions_per_task=12", *MANY_RETRIES, "run.steps=3"]
    settings += ["rollout.max_staleness=1", ANY_GAP]
    train(*settings)
    shutil.rmtree(RUN / "checkpoints/step_000003")
    shutil.rmtree(RUN / "hf")
    assert "Resuming after step 2" in train(*settings)
    assert assert_lag_within(1, 3) == [0, 1, 1]
    for term in ("retry", "reviewer"):
        assert sum(step(number).metrics[f"trained/{term}"] for number in (2, 3))
    assert step(1).metrics["trained/reviewer"] and step(1).metrics["logprob_gap"] < 1e-4
    steps = [step(number).samples for number in (1, 2, 3)]
    plain, _ = reference.train(tiny("qwen3", babbles=True), steps, "gspo", 3e-4, 4e-4, 2, 1e-3, 1e-5, importance=True)
    assert largest_difference(plain, load_model(RUN / "hf")) < 1e-4


def test_a_lagging_run_with_a_teacher_refilling_and_evaluations(train, api, sums):
    """Nothing waits for anything here, so weights arrive whenever they are ready."""
    settings = [
        "dapo",
        "objective.max_rounds=3",
        *api.settings,
        "teacher.warmup_steps=2",
        "run.steps=5",
        "eval.every=2",
    ]
    settings += ["eval.benchmarks=[gsm8k]", f"eval.data={{gsm8k: {sums}}}", "eval.max_tokens=8"]
    train(*settings, "rollout.max_staleness=3", ANY_GAP)
    assert max(assert_lag_within(3, 5)) > 0
    assert [step(number).reviewers for number in (2, 3)] == [{"teacher"}, {"policy"}]
    assert [line["step"] for line in read_lines(RUN / "evaluations.jsonl")] == [0, 2, 4, 5]
    played = [document for own in documents(5) for document in own]
    corpus = preflight(load_config(str(RUN / "config.yaml"))).corpus
    assert len(played) > 10 and played == [document.text for document in corpus.documents(0, len(played))]


def test_a_lagging_run_resumes_with_the_step_that_it_had_generated(train, slow_trainer):
    settings = "rollout.max_staleness=2", "run.steps=4", "checkpoint.every=2", ANY_GAP
    train(*settings)
    unbroken, played = step(3), documents(4)

    def resume_after_step_2(*more):
        shutil.rmtree(RUN / "checkpoints/step_000004")
        shutil.rmtree(RUN / "hf")
        output = train(*settings, *more)
        assert documents(4) == played
        return output

    resume_after_step_2()
    assert assert_lag_within(2, 4) == [0, 1, 2, 1]
    assert (step(3).samples, step(3).episodes) == (unbroken.samples, unbroken.episodes)
    assert step(3).metrics["grad_norm"] == unbroken.metrics["grad_norm"]

    resume_after_step_2("rollout.max_staleness=1")  # The saved step lags by more than that.
    assert assert_lag_within(2, 4) == [0, 1, 0, 1]
    (RUN / "checkpoints/step_000002/ahead/samples.jsonl").write_text("")
    assert "generated again" in resume_after_step_2()
    assert assert_lag_within(2, 4) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("fault", "status"), [(ServersLost(), 0), (ServerError("It is down."), 1), (Interrupted("got SIGTERM", 143), 143)]
)
def test_a_fault_in_a_step_that_is_played_ahead_costs_no_update(train, slow_trainer, monkeypatch, fault, status):
    faults, generate, settings = [fault], Client.generate, ("rollout.max_staleness=2", "run.steps=4", ANY_GAP)

    async def failing_generate(client, request):
        if faults and request.priority == 3:
            raise faults.pop()
        return await generate(client, request)

    monkeypatch.setattr(Client, "generate", failing_generate)
    train(*settings, status=status)
    if status:
        assert "Resuming after step 2" in train(*settings)
    assert assert_lag_within(2, 4) == [0, 1, 0, 1]
    assert len({document for own in documents(4) for document in own}) == 8


def test_a_server_serves_one_run_at_a_time_and_versions_name_their_run(alive, train, servers, sums, monkeypatch):
    versions, generate = [], Client.generate

    async def noting_the_version(client, request):
        versions.extend(request.versions)
        return await generate(client, request)

    monkeypatch.setattr(Client, "generate", noting_the_version)
    with closing(ServerHolds()) as other_run:
        other_run.hold(servers.policy)
        assert f"another run ({other_run.run_name})" in train(status=2)
    assert not versions
    train()
    train("run.dir=second")
    assert len(set(versions)) == 2
    scoring = "eval", servers.policy, "gsm8k", "--data", sums, "eval.max_tokens=2", "--out"
    assert "with a run's weights of step 1@" in alive(*scoring, "scores")[1]
    with closing(ServerHolds()) as other_run:
        other_run.hold(servers.policy)
        assert "is held by another run" in alive(*scoring, "more")[2]


def test_a_tied_model_with_a_head_of_its_own_is_served_with_it(alive, tiny, vllm_python, tmp_path, monkeypatch):
    """Its server starts without weights, so nothing in them can tell it."""
    fork_the_drivers_ranks(monkeypatch)
    model = shutil.copytree(tiny("qwen3", babbles=True, tie_word_embeddings=False), tmp_path / "model")
    edit_config(model, tie_word_embeddings=True)
    settings = *babble(tmp_path, model), f"rollout.python={vllm_python}", f"run.dir={tmp_path / 'run'}", "run.steps=1"
    assert alive("train", *settings)[0] == 0
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["logprob_gap"] < 1e-3


def test_a_matcher_that_returns_a_score_stops_the_run_with_a_checkpoint(train):
    Path("own.py").write_text(
        "import os\ndef match(answer, target): return -1.0 if os.path.exists('run/episodes') else answer == target"
    )
    assert "returned -1.0, but must return True or False" in train(
        "selfplay.matcher=own.py:match", "run.steps=3", "no-constructor", status=2
    )
    assert (RUN / "checkpoints/step_000001").is_dir()


def test_the_control_deals_out_the_same_advantages_to_other_samples(train):
    train("shuffled", "selfplay.documents_per_step=10")
    earned, dealt = (
        [s["advantage"] for s in step().solutions],
        [s["advantage"] for s in step().samples if s["term"] == "solver"],
    )
    assert earned != dealt and sorted(earned) == sorted(dealt)


@pytest.fixture
def sums(tmp_path):
    """In GSM8K's columns. A babbling model's last number is often 0 or 1."""
    rows = [{"question": f"{n} mod 2?", "answer": f"#### {n % 2}"} for n in range(12)] + [
        {"question": "?" * 9000, "answer": "1"}
    ]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "sums.jsonl"


def test_evaluations_during_a_run_that_resumes_and_ends_by_its_tokens(train, sums):
    settings = ["eval.heldout_documents=3", "eval.every=2", "eval.benchmarks=[GSM8K]", f"eval.data={{gsm8k: {sums}}}"]
    settings += ["eval.max_tokens=8", "checkpoint.every=2", "no-constructor"]
    assert "after step 0 | heldout" in train(*settings, "run.steps=2")
    *kept, _ = (RUN / "evaluations.jsonl").read_text().splitlines(keepends=True)
    (RUN / "evaluations.jsonl").write_text("".join(kept))  # as if it had been killed in the last
    settings += ["run.steps=99", f"run.tokens={sum(step(n).metrics['tokens/generated'] for n in (1, 2)) + 1}"]
    train(*settings)
    assert "has finished" in train(*settings)
    lines = read_lines(RUN / "evaluations.jsonl")
    assert [(line["step"], line["name"]) for line in lines] == [(n, e) for n in (0, 2, 3) for e in ("heldout", "gsm8k")]
    first, last = (read_lines(RUN / f"evaluations/step_{number:06}/heldout.jsonl") for number in (0, 3))
    assert [answer["question"] for answer in first] == [answer["question"] for answer in last]
    assert lines[-2]["accuracy"] == sum(answer["correct"] for answer in last) / 3
    assert not {answer["question"] for answer in last} & {task["query"] for n in (1, 2, 3) for task in step(n).tasks}


SAVED_AND_SCORED = "run.steps=2", "checkpoint.every=1", "eval.every=1", "eval.heldout_documents=3", "no-constructor"


def test_a_save_and_an_evaluation_overlap_the_next_step_and_change_nothing(train, monkeypatch):
    train(*SAVED_AND_SCORED, "run.dir=apart", "run.steps=1")  # Its last step has no next one.
    assert "Resuming after step 1" in train(*SAVED_AND_SCORED, "run.dir=apart")

    needs = {
        "evaluation 0 began": ["play 1 began"],
        "play 2 ended": ["evaluation 1 ended"],
        "save 1 began": ["play 2 ended"],
    }
    events = Events(monkeypatch, needs)
    train(*SAVED_AND_SCORED)
    assert events.are_in_order("sync 1 ended", "play 2 began", "evaluation 1 ended", "save 1 ended", "update 2 began")
    assert_same_bits(Path("apart/hf"), RUN / "hf")
    for name in ("episodes/step_000002.jsonl", "evaluations/step_000001/heldout.jsonl"):
        assert read_lines(RUN / name) == read_lines(Path("apart", name)) != []
    own, apart = (json.loads(Path(run, "checkpoints/step_000001/alive.json").read_text()) for run in (RUN, "apart"))
    assert all(own[key] == apart[key] for key in ("step", "documents", "updates"))
    assert own["checksums"]["__0_0.distcp"] == apart["checksums"]["__0_0.distcp"]  # the weights and the optimizer
    assert not (RUN / "checkpoints/step_000001/ahead").exists()
    metrics = step(2).metrics  # It was played before its turn came, and seems no shorter for that.
    assert metrics["seconds/step"] > metrics["seconds/wait"] >= metrics["seconds/selfplay"]
    assert metrics["staleness"] == 0


def test_a_save_that_fails_or_is_signalled_stops_the_run_without_waiting_for_the_next_step(train, monkeypatch):
    def fill_the_disk():
        events.at["save 1 began"] = fill_the_disk
        raise DiskFullError("The disk is full.")

    needs = {"play 2 began": ["never"], "evaluation 1 began": ["never"]}
    events = Events(monkeypatch, needs, at={"save 1 began": fill_the_disk})
    assert train(*SAVED_AND_SCORED, status=1).endswith("The disk is full.\n")
    assert not list(RUN.glob("checkpoints/*")) and not list(RUN.glob("checkpoints/.*"))

    del needs["evaluation 1 began"]
    events.at = {"save 1 began": lambda: signal.raise_signal(signal.SIGTERM)}
    train(*SAVED_AND_SCORED, status=128 + signal.SIGTERM)
    assert [path.name for path in RUN.glob("checkpoints/*")] == ["step_000001"]
    assert events.seen.count("save 1 ended") == len(read_lines(RUN / "metrics.jsonl")) == 1


def test_a_server_that_is_lost_during_a_save_gets_weights_only_once_nothing_is_played(train, monkeypatch):
    pools, admit = [], ServerPool.admit
    monkeypatch.setattr(ServerPool, "admit", lambda pool: (pools.append(pool), admit(pool)))
    at = {"play 2 began": lambda: pools[0].mark_lost(dict.fromkeys(pools[0].urls, "it was unplugged"))}
    events = Events(monkeypatch, {"save 1 began": ["play 2 began"], "play 2 ended": ["waiting"]}, at)
    until_played = Rollouts._until_played

    def noting_the_wait(rollouts):
        events.seen += ["waiting"] * ("save 1 ended" in events.seen)
        return until_played(rollouts)

    monkeypatch.setattr(Rollouts, "_until_played", noting_the_wait)
    assert "it was unplugged" in train("run.steps=2", "checkpoint.every=1", "no-constructor")
    assert events.are_in_order("save 1 ended", "play 2 ended", "sync 1 began", "play 2 began", "update 2 began")
    assert step(2).metrics["logprob_gap"] < 1e-3


def test_a_lagging_run_with_extra_rounds_never_plays_a_benchmarks_question_and_counts_them(train):
    Path("mine.jsonl").write_text("".join(Path("corpus.jsonl").read_text().splitlines(keepends=True)[:6]))
    settings = ["eval.benchmarks=[mine]", "eval.data={mine: mine.jsonl}", "eval.limit=2", "eval.max_tokens=4"]
    settings += ["dapo", "objective.max_rounds=3", "rollout.max_staleness=1", ANY_GAP, "checkpoint.every=1"]
    output = train(*settings) + train(*settings, "run.steps=3")
    played = [document for own in documents(3) for document in own]
    assert {document[8] for document in played} == set("klmn")
    corpus = preflight(load_config(str(RUN / "config.yaml"))).corpus
    assert played == [document.text for document in corpus.documents(0, len(played))]
    assert json.loads((RUN / "left_out.json").read_text())["benchmarks"]["mine"]["left_out"] == 6
    assert "6 of 10 documents hold a benchmark's question" in output and "NOT" not in output
    last = read_lines(RUN / "evaluations.jsonl")[-1]
    assert (last["step"], last["change_since"], last["both_answered"]["mean"]) == (3, 0, None)
    assert "since step 0 | where both answered: too few" in output


def test_a_running_server_is_scored_and_the_scoring_resumes(alive, servers, sums, tmp_path):
    def score(*more, status=0):
        before = generations(servers.second)
        found, _, errors = alive(
            "eval", servers.second, "gsm8k", "--data", sums, "--out", out, "eval.max_tokens=9", *more
        )
        assert found == status, errors
        return errors if status else generations(servers.second) - before

    out, file = tmp_path / "out", tmp_path / "out/model/gsm8k.jsonl"
    assert score("eval.samples=3") == 36
    whole, result = file.read_bytes(), json.loads((out / "results.json").read_text())["results"]["gsm8k"]["model"]
    assert (result["questions"], result["samples"], result["too_long"]) == (13, 3, 1 / 13)
    assert result["cut_off"] == sum(answer["tokens"] == 9 and answer["cut_off"] for answer in read_lines(file)) / 39 > 0
    assert len({answer["output"] for answer in read_lines(file)[:3]}) > 1
    assert json.loads((out / "results.json").read_text())["protocol"]["dtype"] == "float32"  # the server's own

    file.write_bytes(b"".join(whole.splitlines(keepends=True)[:11])[:-5])
    assert score("eval.samples=3") == 26
    assert file.read_bytes() == whole
    assert score("eval.samples=3") == 0
    assert score() == 0
    assert "differ in: temperature, samples" in score("eval.samples=1", status=2)


@pytest.fixture
def score(alive, servers, monkeypatch):
    """`alive eval`, with the running policy server in place of each one that it would start."""
    real_serving = evaluate.serving

    def serving(config, models, *rest):
        running = {"servers": 0, "given_urls": (servers.policy,)}
        return real_serving(config, [replace(own, model=replace(own.model, **running)) for own in models], *rest)

    monkeypatch.setattr(evaluate, "serving", serving)

    def run(*arguments, status=0):
        found, output, errors = alive("eval", *arguments)
        assert found == status, errors
        return output + errors

    return run


def test_a_users_benchmark_and_the_masks_score_after_a_run_as_they_did_during_it(train, score, tiny):
    rows = [
        {"prompt": [{"role": "user", "content": f"{n} mod 2?"}], "reward_model": {"ground_truth": str(n % 2)}}
        for n in range(6)
    ]
    parquet.write_table(Table.from_pylist(rows), "test.parquet")
    Path("own.py").write_text("def odd(answer, target):\n    return target == '1'\n")
    own = ["eval.benchmarks=[Parity]", "eval.data={Parity: test.parquet}", "eval.max_tokens=8"]
    own += ["eval.custom={Parity: {judge: 'own.py:odd', pattern: '(?s)(\\S)'}}"]
    output = train(*own, "eval.heldout_documents=3", "eval.mask_words=2")
    assert "answer: reward_model.ground_truth" in output and "after step 1 | Parity 50.0%" in output

    output = score(RUN, "heldout", "Parity", "eval.max_tokens=8", "--base", tiny("qwen3", babbles=True), "--out=after")
    for name in ("heldout", "Parity"):
        assert read_lines(Path(f"after/model/{name}.jsonl")) == read_lines(
            RUN / f"evaluations/step_000001/{name}.jsonl"
        )
    results = json.loads(Path("after/results.json").read_text())["results"]
    assert (results["heldout"]["model"]["held_out"], results["heldout"]["base"]["held_out"]) == (True, None)
    assert results["Parity"]["difference"]["mean"] == 0
    assert "These documents were held out of the run" in output and "NOT" not in output

    output = score(RUN / "hf", "heldout", "eval.heldout_documents=5", "--out=more")
    assert "2 of these 5 documents were NOT held out" in output and "| heldout (NOT held out)" in output
    assert json.loads(Path("more/results.json").read_text())["results"]["heldout"]["model"]["held_out"] is False


def test_a_run_and_a_later_evaluation_measure_the_same_self_correction(train, score):
    prompts = "prompts.self_review='{question} is {solution}?'", "prompts.retry_hint=' after {critique}'"
    output = train("eval.self_correction=true", "eval.heldout_documents=3", "eval.mask_words=2", *prompts)
    rates = read_lines(RUN / "evaluations.jsonl")[-1]["self_correction"]
    answers = read_lines(RUN / "evaluations/step_000001/heldout.jsonl")
    assert rates["wrong"] + rates["right"] == len(answers) and "its own review fixes" in output
    assert "| self-correction" in score(RUN, "heldout", "eval.self_correction=true", "--out=after")
    assert json.loads(Path("after/results.json").read_text())["results"]["heldout"]["model"]["self_correction"] == rates
    assert "differ in: self_correction" in score(RUN, "heldout", "--out=after", status=2)


def test_a_judge_that_fails_during_a_run_stops_it_with_a_checkpoint(train, sums):
    Path("fussy.py").write_text(
        "import os\ndef judge(answer, target): return 1 / (not os.path.exists('run/episodes')) > 0"
    )
    own = ["eval.benchmarks=[sums]", f"eval.data={{sums: {sums}}}", "eval.max_tokens=4", "eval.limit=3", "eval.every=1"]
    own += ["eval.custom={sums: {judge: 'fussy.py:judge', pattern: '(?s)(\\S)'}}"]
    assert "fussy.py:judge raised ZeroDivisionError" in train(*own, "no-constructor", "run.steps=2", status=2)
    assert (RUN / "checkpoints/step_000001").is_dir()

    # The attempt has left right answers to the old file, and now every answer is wrong.
    shutil.copyfile(RUN / "evaluations/step_000000/sums.jsonl", RUN / "evaluations/step_000001/sums.jsonl")
    Path("strict.py").write_text("def judge(answer, target): return False")
    own[-1] = own[-1].replace("fussy", "strict")
    sums.write_text("".join(json.dumps({"question": f"{n} mod 3?", "answer": n % 3}) + "\n" for n in range(2)))
    output = train(*own, "no-constructor", "run.steps=1", "run.accept_changes=true")
    assert "The benchmark sums is not the one" in output and "The judge of sums has changed" in output
    assert re.search(r"after step 1 \| sums 0.0% .* of 2 questions", output)


@pytest.mark.extended
def test_a_benchmarks_file_may_move_but_not_change_when_a_run_resumes(train, sums):
    own = ["eval.benchmarks=[sums]", f"eval.data={{sums: {sums}}}", "eval.max_tokens=4", "eval.limit=3"]
    own += ["eval.custom={sums: {judge: 'own.py:judge', pattern: '(?s)(\\S)'}}", "no-constructor"]
    Path("own.py").write_text("def judge(answer, target): return True")
    train(*own, "checkpoint.every=1")
    assert "The benchmark sums" not in train(*own, f"eval.data={{sums: {shutil.copy(sums, 'moved.jsonl')}}}")
    sums.write_text(sums.read_text().replace("mod 2", "mod two"))
    assert "The benchmark sums is not the one that the run began with" in train(*own, "run.steps=2", status=2)


def test_flags_describe_a_users_file_and_answers_are_kept_only_for_the_same_judge(
    score, servers, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("quiz.jsonl").write_text("".join(json.dumps({"q": {"en": f"{n}?"}, "a": "b"}) + "\n" for n in range(8)))
    command = [servers.second, "quiz", "--data=quiz.jsonl", "--question=q.en", "--answer=a", "--out=out"]
    command += ["--prompt=Say a letter for {question}", "--pattern=([a-d])", "eval.max_tokens=16", "eval.samples=4"]
    assert "quiz | question: q.en | answer: a | judge: exact" in score(*command)
    answers = read_lines(Path("out/model/quiz.jsonl"))
    assert [a["correct"] for a in answers] == [[c for c in a["output"] if c in "abcd"][-1:] == ["b"] for a in answers]
    assert 0 < sum(answer["correct"] for answer in answers) < len(answers) == 32
    assert "Scoring" not in score(*command)
    assert "differ in: judge" in score(*command, f"--judge={PLUGINS}:nearly_equal", status=2)


def test_a_gap_past_its_bound_stops_the_run(train):
    assert "past rollout.max_logprob_gap" in train("rollout.max_logprob_gap=1e-12", status=1)


@pytest.mark.parametrize(
    "name", ["wikipedia/paragraphs_multilingual", "wikipedia/articles", "gsm8k/train", "code/problems"]
)
def test_the_loop_on_real_corpora(train, shared_data, name):
    corpus = f"data.path={shared_data / name}.jsonl"
    train(corpus, "data.max_tokens=160", "selfplay.constructor=random", "selfplay.documents_per_step=4")
    assert len(step().solutions) >= 32
    assert step().metrics["grad_norm"] > 0
    assert step().metrics["logprob_gap"] < 1e-3


def test_the_loop_on_wikipedia_in_each_of_six_languages(train, shared_data):
    languages = {"en": read_lines(shared_data / "wikipedia/paragraphs.jsonl")[:5]}
    for line in read_lines(shared_data / "wikipedia/paragraphs_multilingual.jsonl"):
        languages.setdefault(line["language"], []).append(line)
    for name, lines in languages.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    sources = f"data.sources={json.dumps([{'path': f'{name}.jsonl'} for name in languages])}"
    train("data.path=", sources, "data.max_tokens=160", "selfplay.constructor=random", "selfplay.documents_per_step=18")
    solved = [episode["document"] for episode in step().episodes if any(t["solutions"] for t in episode["tasks"])]
    assert len(languages) == 6
    assert all(any(chunk in line["text"] for chunk in solved for line in lines) for lines in languages.values())
    assert step().metrics["grad_norm"] > 0


def test_play_shows_prompts_outputs_and_rates(train, servers):
    rewards = f"selfplay.solver_reward={REWARDS}:partial_credit"
    settings = (
        "prompts.system=Be brief.",
        "prompts.constructor.max_tokens=12",
        "prompts.constructor.pattern=^.?.?([a-d])",  # Some tasks are invalid, whatever earlier tests have trained.
        "prompts.reviewer.max_tokens=16",
        rewards,
    )
    settings += (f"rollout.urls=[{servers.second}]", f"model.path={servers.second_model}")
    shown = train(*settings, "--documents", 3, "--out", "played.jsonl", "--report", "page.html", command=["play"])
    assert not RUN.exists()
    assert [shown.count(f"=== The {role} prompt") for role in ("constructor", "solver", "reviewer", "FCP")] == [1] * 4
    assert shown.count("│ Be brief.") == 4 and "<|im_start|>system" in shown
    episodes = read_lines(Path("played.jsonl"))
    tasks = [task for episode in episodes for task in episode["tasks"]]
    invalid = [task for task in tasks if task["invalid"]]
    assert len(episodes) == 3 and 0 < len(invalid) < len(tasks)
    assert all(printable(line) in shown for task in invalid for line in task["text"].split("\n"))
    assert "score unreadable" in shown and "The reviewer wrote" in shown and "likeness" in shown
    assert re.search(rf"rate/invalid +{len(invalid) / len(tasks):.0%}", shown)
    assert episodes[0]["document"].split()[-1] in Path("page.html").read_text()


def test_play_names_a_prompt_that_the_server_cannot_take_and_a_reward_that_fails(train):
    assert "The server's context is" in train("prompts.solver.max_tokens=900", command=["play"], status=2)
    Path("own.py").write_text("def divide(task): return 1 / 0")
    errors = train("selfplay.constructor_reward=own.py:divide", command=["play"], status=2)
    assert "ZeroDivisionError" in errors and 'own.py", line 1' in errors and "Task(text=" in errors


def test_own_rewards_set_the_advantages_and_their_parts_are_metrics(train):
    train(f"selfplay.solver_reward={REWARDS}:slow_check", f"selfplay.constructor_reward={REWARDS}:varied_tasks")
    played = step()
    for role, rewarded in (("solver", played.solutions), ("constructor", played.tasks)):
        assert all(own["reward"] == pytest.approx(sum(own["parts"].values())) for own in rewarded)
        for name in rewarded[0]["parts"]:
            assert played.metrics[f"reward/{role}/{name}"] == pytest.approx(
                fmean(own["parts"][name] for own in rewarded)
            )
        trained = [sample["advantage"] for sample in played.samples if sample["term"] == role]
        assert trained == [own["advantage"] for own in rewarded] and any(trained)


def test_a_reward_that_fails_stops_the_run_with_a_checkpoint_and_its_input(train):
    Path("own.py").write_text(
        "import os\ndef reward(solution): return float('nan' if os.path.exists('run/episodes') else 0)"
    )
    errors = train("selfplay.solver_reward=own.py:reward", "run.steps=3", status=2)
    (given,) = json.loads((RUN / "logs/failed-input.json").read_text())
    assert "returned nan" in errors and f"query={given['query']!r}" in errors
    assert (RUN / "checkpoints/step_000001").is_dir()


def test_a_warning_quotes_an_output_that_failed(train):
    warned = train("prompts.constructor.pattern=(never written)", "selfplay.tasks_per_document=2")
    assert "the constructor's pattern found no span" in warned
    assert printable(step().tasks[0]["text"].split("\n")[0]) in warned


@pytest.mark.extended
def test_masks_in_documents_that_a_parent_trained_on_are_never_called_held_out(train):
    train("no-constructor", "checkpoint.every=1", "selfplay.documents_per_step=10")
    branch = "no-constructor", "run.dir=branch", "run.branch_from=run", "eval.heldout_documents=3", "checkpoint.every=1"
    output = train(*branch, "run.steps=2")
    shutil.rmtree(RUN)
    output += train(*branch, "run.steps=3")
    assert "3 of these 3 documents were NOT held out" in output and "| heldout" not in output
    scores = [(line["step"], line["name"]) for line in read_lines(Path("branch/evaluations.jsonl"))]
    assert scores == [(step, "trained-on-masks") for step in (1, 2, 3)]
    assert not Path("branch/best").exists()


def test_a_branch_plays_the_documents_that_its_parent_went_on_to(train):
    train("run.steps=2", "checkpoint.every=1")
    branch = "run.steps=2", "run.dir=branch", "run.branch_from=run/checkpoints/step_000001"
    train(*branch, "selfplay.temperature=0.9")
    assert Path("branch/drawn.bin").read_bytes() == (RUN / "drawn.bin").read_bytes() != b""
    played = read_lines(Path("branch/episodes/step_000002.jsonl"))
    assert [episode["document"] for episode in played] == [episode["document"] for episode in step(2).episodes]


def matching_when(condition):
    """Returns settings under which every output is an answer, and the matcher sees how many steps are recorded."""
    Path("staged.py").write_text(
        "from pathlib import Path\n"
        "def matches(answer, target):\n"
        "    step = len(Path('run/metrics.jsonl').read_text().splitlines())\n"
        f"    return {condition}\n"
    )
    roles = "selfplay.constructor=random", "selfplay.random_words=1", "prompts.solver.pattern=(?s)(.+)"
    return (
        *roles,
        f"selfplay.matcher={Path.cwd()}/staged.py:matches",
        "eval.heldout_documents=5",
        "eval.every=1",
        "optimizer.lr=1e-5",
    )


def test_a_run_without_a_usable_task_saves_and_stops_and_says_why(train):
    settings = *matching_when("step == 0 and len(answer) % 2 == 0"), "run.steps=4", "eval.every=0"
    output = train(*settings, "run.patience=2", status=1)
    assert "stopped after step 3. No task was usable in 2 step(s)" in output
    assert "seem unsolvable" in output.partition("No task was usable")[2]
    assert "Held out: " in output and not (RUN / "hf").exists()
    assert [path.name for path in RUN.glob("checkpoints/*")] == ["step_000003"]
    assert "Resuming after step 3" in train(*settings, "run.patience=0")


def test_a_run_that_gets_worse_stops_and_has_kept_its_best_weights(alive, train):
    settings = *matching_when("step < 2 and (step == 1 or target != 'a')"), "run.steps=5", "checkpoint.snapshot_every=1"
    output = train(*settings, status=1)
    scores = read_lines(RUN / "evaluations.jsonl")
    assert [line["step"] for line in scores] == [0, 1, 2, 3] and "after steps 2 and 3" in output
    assert scores[1]["accuracy"] > scores[0]["accuracy"] > scores[2]["accuracy"] == 0
    assert scores[3]["change"]["mean"] == -scores[0]["accuracy"] and scores[3]["change"]["high"] < 0
    assert "best/ holds the weights after step 1, and beats the last checkpoint" in output
    assert alive("convert", "verify", RUN / "best", RUN / "snapshots/step_000001")[0] == 0

    ending = train(*settings, "eval.stop_on_decline=false").partition("Results are in")[2].splitlines()
    assert ending[1].startswith(f"Held out: {scores[0]['accuracy']:.1%} after step 0, and 0.0% after step 5.")
    assert "beats the export in hf/" in ending[2]
    assert "inside run.dir" in train(*settings, f"model.path={RUN / 'best'}", status=2)

    branch = train(*settings, "run.dir=branch", "run.branch_from=run", "run.steps=4", "eval.stop_on_decline=false")
    assert f"Held out: {scores[0]['accuracy']:.1%} after step 0, and 0.0% after step 4." in branch
    assert [line["step"] for line in read_lines(Path("branch/evaluations.jsonl"))] == [0, 1, 2, 3, 4]
    assert alive("convert", "verify", "branch/best", RUN / "snapshots/step_000003")[0] == 0


def test_a_reviewer_that_can_judge_earns_trust_which_a_resume_keeps(train, api, tiny):
    def judge(message):
        if not (asked := re.fullmatch(r"(?s)(.?)=(.+?)\?.*", message)):
            return completion("Ready.")
        return completion(f"Compared.\n{int(asked[1].lower() == asked[2])}")

    api.answer = judge
    settings = *api.settings, "teacher.warmup_steps=0", "selfplay.reviewer=teacher", "selfplay.reviews=trusted"
    settings += "teacher.template={answer}={target}? {solution}", "selfplay.documents_per_step=8", "checkpoint.every=1"
    settings += ("optimizer.epsilon=1e-5",)
    train(*settings)
    assert "Resuming after step 1" in train(*settings, "run.steps=2")
    first, second = step(1).metrics, step(2).metrics
    assert (first["reviewer/trust"], first["trained/fcp"], first["reviewer/concordance"]) == (0, 0, 1)
    checked = first["reviewer/checked"]
    assert second["reviewer/trust"] == pytest.approx(2 * checked / (checked + 1.959964**2) - 1)
    assert first["rate/reviewed"] < second["rate/reviewed"] < 1 and second["trained/fcp"] > 0
    steps = [step(number).samples for number in (1, 2)]
    plain, _ = reference.train(tiny("qwen3", babbles=True), steps, "gspo", 3e-4, 4e-4, 2, 1e-3, 1e-5)
    assert largest_difference(plain, load_model(RUN / "hf")) < 1e-4


def test_aime_gets_32_samples_beside_a_benchmark_with_one_and_stored_answers_keep_theirs(score, sums, tiny):
    Path("aime.jsonl").write_text(json.dumps({"problem": "3 mod 2?", "answer": "001"}))
    command = tiny("qwen3", babbles=True), "aime24", "gsm8k", "--data=aime24=aime.jsonl", f"--data=gsm8k={sums}"
    assert "aime24 | samples: 32 | temperature: 0.7" in score(*command, "eval.max_tokens=4", "--out=new")
    results = json.loads(Path("new/results.json").read_text())["results"]
    assert [results[name]["model"]["samples"] for name in ("aime24", "gsm8k")] == [32, 1]
    assert len({answer["output"] for answer in read_lines(Path("new/model/aime24.jsonl"))}) > 1

    score(*command, "eval.max_tokens=4", "--out=earlier", "eval.samples=1")
    assert "Scoring" not in score(*command, "eval.max_tokens=4", "--out=earlier")
