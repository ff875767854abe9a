"""A run folder, checkpoint and evaluation that each release wrote, with what that release went on to do from them."""

import json
import shutil
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.config.keys import with_values
from megatron_alive.driver.preflight import preflight, settled
from megatron_alive.driver.resuming import check_earlier_run
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import as_it_began, find_changes, write_config
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.endpoint import request_for
from megatron_alive.rollout.replies import Replies, reply_key
from tests.support.command import read_lines
from tests.support.models import largest_difference, load_model

# ea7294a wrote the first, and b8d42ee the second, which has more keys under the same version.
FORMAT_1 = "format_1", "format_1_last"
RUN = Path("run")
NO_TEACHER = "teacher.url=http://127.0.0.1:1/v1"  # Nothing listens there: the warm-up is over.


@pytest.fixture(autouse=True, params=[*FORMAT_1, "format_2"])
def fixture(request, tmp_path, monkeypatch):
    """Works in a copy, and gives the original's folder."""
    original = Path(__file__).with_name(request.param)
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    return original


@pytest.fixture
def following():
    return json.loads(Path("following.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [*FORMAT_1, pytest.param("format_2", marks=pytest.mark.extended)], indirect=True)
def test_it_resumes_on_the_same_documents_and_seeds_with_its_optimizer(alive, monkeypatch, following):
    generate, asked = Client.generate, []

    async def noting(client, request):
        asked.append([request.seed, request.prompt_ids.tolist()])
        return await generate(client, request)

    monkeypatch.setattr(Client, "generate", noting)
    earlier = {name: read_lines(RUN / name) for name in ("metrics.jsonl", "evaluations.jsonl")}
    ahead = read_lines(RUN / "checkpoints/step_000002/ahead/samples.jsonl")
    status, output, errors = alive("train", "recipe.yaml", NO_TEACHER)
    assert status == 0, errors
    assert "Resuming after step 2" in output + errors

    assert read_lines(RUN / "samples/step_000003.jsonl") == ahead
    documents = [[line["document"] for line in read_lines(RUN / f"episodes/step_{n:06}.jsonl")] for n in (3, 4)]
    assert documents == following["documents"]
    assert [request for request in following["step_4_constructions"] if request not in asked] == []
    assert all(read_lines(RUN / name)[: len(lines)] == lines for name, lines in earlier.items())
    assert [line["step"] for line in read_lines(RUN / "evaluations.jsonl")] == [0, 0, 2, 2, 4, 4]

    assert read_lines(RUN / "metrics.jsonl")[2]["grad_norm"] == pytest.approx(following["step_3"]["grad_norm"], 1e-4)
    assert alive("convert", "verify", RUN / "snapshots/step_000003", "after_step_3", "--tolerance", 1e-5)[0] == 0


def test_a_run_of_the_first_release_is_told_once_that_its_order_may_change(fixture, capsys):
    config = load_config("recipe.yaml", NO_TEACHER)
    for _ in range(2):
        write_config(RunFolder(RUN), config, {})
    assert capsys.readouterr().err.count("its order and its held-out masks may differ") == (fixture.name == "format_1")


@pytest.mark.parametrize("fixture", FORMAT_1, indirect=True)
@pytest.mark.parametrize("staleness", [0, 1])
def test_if_it_shared_its_gpus_it_is_colocated_unless_it_lags(staleness):
    saved = (RUN / "config.yaml").read_text().replace("shared_gpus: false", "shared_gpus: true")
    (RUN / "config.yaml").write_text(saved.replace("max_staleness: 1", f"max_staleness: {staleness}"))
    assert load_config("run/config.yaml").rollout.colocate is (staleness == 0)


@pytest.mark.parametrize("fixture", FORMAT_1, indirect=True)
@pytest.mark.parametrize("command", [["recipe.yaml"], ["run/config.yaml"], ["recipe.yaml", "base-prompts", "paper"]])
def test_it_goes_on_with_the_settings_that_it_began_with(command):
    began = load_config("recipe.yaml", NO_TEACHER)
    for _ in range(2):  # Resuming writes its config again, in the present format.
        config = preflight(load_config(*command, NO_TEACHER)).config
        assert not find_changes(RunFolder(RUN), config, {})
        assert config.prompts == began.prompts.model_copy(update={"style": "chat"})
        selfplay = config.selfplay
        assert (selfplay.reviews, selfplay.replace_repeats, selfplay.hide_target_from_fcp) == ("all", False, False)
        assert (config.objective.averaging, config.run.patience, config.eval.stop_on_decline) == ("sequence", 0, False)
        write_config(RunFolder(RUN), config, {})
        assert (RUN / "config.yaml").read_text().startswith("format_version: 2")


@pytest.mark.parametrize("fixture", FORMAT_1, indirect=True)
@pytest.mark.parametrize("setting", ["prompts.solver.template=Mine: {query}", "objective.averaging=auto"])
def test_a_setting_that_the_user_gives_is_still_a_change(setting):
    edited = preflight(load_config("recipe.yaml", NO_TEACHER, setting)).config
    assert [change.key for change in find_changes(RunFolder(RUN), edited, {})] == [setting.partition("=")[0]]


@pytest.mark.parametrize("fixture", ["format_1_last"], indirect=True)
def test_it_holds_nothing_out_where_its_gpu_recipe_now_would():
    saved = (RUN / "config.yaml").read_text()
    (RUN / "config.yaml").write_text(saved.replace("heldout_documents: 2", "heldout_documents: 0"))
    assert as_it_began(load_config("qwen3-8b"), RunFolder(RUN)).eval.heldout_documents == 0
    assert as_it_began(load_config("qwen3-8b"), RunFolder("new")).eval.heldout_documents == 256
    assert as_it_began(load_config("recipe.yaml", "eval.every=50"), RunFolder(RUN)).eval.every == 50
    assert not settled(load_config("qwen3-8b", "sft", "run.dir=run")).generates


@pytest.mark.parametrize("fixture", ["format_1_last"], indirect=True)
def test_it_is_told_how_to_keep_its_layout_where_its_recipe_is_now_colocated(capsys):
    recipe = "recipe.yaml", NO_TEACHER, "rollout.colocate=true", "parallel.data=2"
    check_earlier_run(preflight(load_config(*recipe)))
    advice = capsys.readouterr().err.partition("To keep its layout, add: ")[2].split()
    assert advice == ["parallel.data=1", "rollout.colocate=false"]
    check_earlier_run(preflight(load_config(*recipe, *advice)))
    assert "colocated" not in capsys.readouterr().err


@pytest.mark.parametrize("fixture", ["format_1_last"], indirect=True)
def test_a_sweep_does_not_put_new_runs_beside_it_unasked(alive):
    Path("grid").mkdir()
    RUN.rename("grid/a_seed-0")
    sweep = {"dir": "grid", "steps": 4, "seeds": [0, 1], "inherits": "recipe.yaml", "backbones": {"a": {}}}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    status, _, errors = alive("sweep", "sweep.yaml", "--dry-run")
    assert status == 2 and "a_seed-0 began under an earlier release" in errors
    assert alive("sweep", "sweep.yaml", "--dry-run", "run.accept_changes=true")[0] == 0


@pytest.mark.parametrize("fixture", ["format_1"], indirect=True)
def test_a_plugin_that_its_job_renamed_and_an_added_benchmark_are_no_changes():
    saved = (RUN / "config.yaml").read_text()
    (RUN / "config.yaml").write_text(saved.replace("matcher: exact", "matcher: plugin_matcher.py:same"))
    config = load_config(str(RUN / "config.yaml"), "selfplay.matcher=mine.py:same")
    config = with_values(config, {"eval.data": config.eval.data | {"mine": "mine.jsonl"}})
    assert not find_changes(RunFolder(RUN), config, {})
    changed = with_values(config, {"selfplay.matcher": "mine.py:other", "eval.data": {"gsm8k": "other.jsonl"}})
    assert {change.key for change in find_changes(RunFolder(RUN), changed, {})} == {"selfplay.matcher", "eval.data"}


def test_it_converts(alive):
    assert alive("convert", "to-hf", RUN, "converted")[0] == 0
    # Its four updates so far, and the two of step 3, each move a weight by about the rate of 1e-3 at most.
    assert 1e-3 < largest_difference(load_model("converted"), load_model("model")) < 5e-3
    assert 5e-4 < largest_difference(load_model("converted"), load_model("after_step_3")) < 2.5e-3


def test_it_reports(alive):
    status, _, errors = alive("report", RUN)
    assert status == 0, errors
    page = (RUN / "report.html").read_text()
    assert all(word in page for word in ("gsm8k", "a b c d", "The second step is wrong."))


def test_the_teachers_replies_are_found_by_their_requests(following):
    replies, teacher = Replies(RUN / "replies/teacher.jsonl"), load_config("recipe.yaml").teacher
    messages = [request["messages"][0]["content"] for request in following["teacher_requests"]]
    messages = [message for message in messages if message.endswith("?")]  # A run first tries its teacher.
    found = [replies.get(reply_key(request_for(teacher, message), "")).text for message in messages]
    assert found == [f"The second step is wrong.\n{len(message) % 2}" for message in messages]
    assert len(set(messages)) == len(read_lines(RUN / "replies/teacher.jsonl")) > 0


def test_the_evaluation_is_taken_as_finished(alive, fixture):
    status, output, errors = alive("eval", RUN, "gsm8k", "--data=sums.jsonl", "--out=evaluation", "eval.max_tokens=8")
    assert status == 0, errors
    assert "Scoring" not in output + errors
    before, after = (json.loads((folder / "evaluation/results.json").read_text()) for folder in (fixture, Path()))
    assert after["results"] == before["results"]
    command = "eval", RUN, "gsm8k", "--data=sums.jsonl", "--out=evaluation", "eval.max_tokens=8"
    assert "differ in: float32_head" in alive(*command, "model.float32_head=true")[2]
    assert "differ in: server" in alive(*command, "rollout.arguments=[--kv-cache-dtype=fp8]")[2]


def test_its_model_is_recognised_and_another_is_not():
    def changes():
        inputs = preflight(load_config("recipe.yaml", NO_TEACHER))
        return [change.key for change in find_changes(RunFolder(RUN), inputs.config, inputs.fingerprints)]

    assert changes() == []
    shutil.copyfile("after_step_3/model.safetensors", "model/model.safetensors")
    assert changes() == ["model"]


@pytest.mark.parametrize("fixture", ["format_2"], indirect=True)
def test_what_it_stored_knows_its_template_its_benchmark_and_its_documents():
    config = load_config("recipe.yaml", NO_TEACHER)
    Path("model/chat_template.jinja").write_text(Path("model/chat_template.jinja").read_text() + " ")
    Path("sums.jsonl").write_text(Path("sums.jsonl").read_text().replace("mod", "modulo"))
    trained = [line["document"] for line in read_lines(RUN / "episodes/step_000001.jsonl")]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in trained * 2))
    inputs = preflight(config)
    changed = {change.key for change in find_changes(RunFolder(RUN), inputs.config, inputs.fingerprints)}
    assert changed == {"model", "benchmark gsm8k", "corpus"}
    assert inputs.eval_sets[0].name == "trained-on-masks"
