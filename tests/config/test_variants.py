"""What the settings resolve to, and the traits of their fields."""

import pytest
from pydantic import ValidationError

from megatron_alive import load_config
from megatron_alive.config.keys import map_paths, stated_values, with_values
from megatron_alive.config.variants import resolve

TEACHER = "teacher.model=t", "teacher.url=http://host/v1", "teacher.warmup_steps=2"


def resolved(*arguments):
    return resolve(load_config("model.path=m", *arguments))


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [("gpu", 256), ("external", 256), ("fcp", 0), ("only-solver", 0), ("no-reviewer", 0), ("sft", 0)],
)
def test_which_recipes_warm_up_when_there_is_a_teacher(recipe, steps):
    assert resolved(recipe, "teacher.model=t").phases.warmup_steps == steps
    assert resolved(recipe).phases.warmup_steps == 0


def test_the_turns_begin_after_the_warm_up():
    phases = resolved(*TEACHER, "objective.turns=[1,2]").phases
    terms = ["+".join(sorted(phases.at(step).terms)) for step in range(1, 7)]
    assert terms == ["distill", "distill", "constructor", "fcp+solver", "fcp+solver", "constructor"]
    assert (phases.at(2).reviewer, phases.at(3).reviewer) == ("teacher", "policy")


def test_a_second_model_has_its_own_path_and_servers():
    layout = "parallel.data=2", "rollout.servers=3"
    policy, frozen = resolved("frozen-constructor", *layout, "constructor.urls=[http://host:1]").models
    assert (policy.ranks, policy.servers, policy.given_urls) == (2, 3, ())
    assert (frozen.path, frozen.ranks, frozen.servers, frozen.given_urls) == ("m", 0, 0, ("http://host:1",))
    policy, decoupled = resolved("decoupled-constructor", *layout, "constructor.path=c").models
    assert (decoupled.path, decoupled.ranks, decoupled.servers, decoupled.terms) == ("c", 2, 1, {"constructor"})
    assert "constructor" not in policy.terms


def test_an_api_is_called_only_while_a_step_needs_it():
    assert [list(resolved(*TEACHER).endpoints(step)) for step in (1, 2)] == [["teacher"], []]
    assert list(resolved(*TEACHER, "external", "teacher.stage=train").endpoints(2)) == ["teacher"]
    assert resolved(*TEACHER, "external", "teacher.stage=generate").endpoints() == {}


def test_a_replay_calls_only_the_users_loss():
    own = "objective.loss=a.py:f", "selfplay.matcher=b.py:f", "eval.benchmarks=[gsm8k]", *TEACHER
    own += ("eval.custom={gsm8k: {judge: 'c.py:f'}}", "frozen-constructor")
    assert {name for name, _ in resolved(*own).functions} == {"a.py:f", "b.py:f", "c.py:f"}
    replay = resolved(*own, "run.replay=earlier")
    assert [name for name, _ in replay.functions] == ["a.py:f"]
    assert ([model.servers for model in replay.models], replay.benchmarks, replay.endpoints()) == ([0], {}, {})


def test_every_path_is_mapped_and_what_is_unset_stays_so():
    data = "data.sources=[{path: a}, {preset: wikipedia}]", "eval.benchmarks=[gsm8k]", "eval.data={gsm8k: b}"
    config = map_paths(load_config("model.path=m", *data), lambda key, path, kind: f"{kind.name} {key} {path}")
    assert stated_values(config) == {
        "model.path": "MODEL model.path m",
        "data.sources": [{"path": "DATA data.sources[0].path a"}, {"preset": "wikipedia"}],
        "eval.benchmarks": ["gsm8k"],
        "eval.data": {"gsm8k": "DATA eval.data.gsm8k b"},
        "run.dir": "FOLDER run.dir runs/alive",
    }


def test_a_value_that_code_sets_is_validated():
    with pytest.raises(ValidationError, match="greater than or equal to 1"):
        with_values(load_config("model.path=m"), {"run.steps": 0})
