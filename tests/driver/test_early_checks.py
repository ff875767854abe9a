"""What can be known before a process starts ends the command then, with status 2."""

import errno
import socket
from pathlib import Path

import pytest

from megatron_alive import UserError
from megatron_alive.launch.checks import checked_submission
from megatron_alive.launch.cluster import parse_cluster
from megatron_alive.standalone.serve import _claiming_port
from tests.support.command import babble, free_port
from tests.support.endpoint import chat_api, completion
from tests.support.providers import EMPTY_ACCOUNTS, RATE_LIMITS


class Started(Exception):
    pass


@pytest.fixture
def train(alive, tiny, tmp_path, monkeypatch):
    def start(*_):
        raise Started

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megatron_alive.driver.train.running_policies", start)
    return lambda *settings: alive("train", *babble(tmp_path, tiny("qwen3")), "run.dir=run", *settings)


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        (["selfplay.matcher=own.py:three"], "(answer, target)"),
        (["selfplay.constructor=own.py:one"], "(document, rng)"),
        (["selfplay.solver_reward=own.py:three"], "(solution)"),
        (["selfplay.constructor_reward=own.py:three"], "(task)"),
        (["eval.masks_by=own.py:one", "eval.heldout_documents=2"], "(document, rng)"),
    ],
)
def test_a_plugin_with_another_signature(train, settings, arguments):
    Path("own.py").write_text("def one(a): ...\ndef three(a, b, c): ...\n")
    status, _, errors = train(*settings)
    assert status == 2 and f"will be called with {arguments}" in errors


@pytest.mark.parametrize("section", ["teacher", "constructor"])
@pytest.mark.parametrize(("code", "cause"), [(401, "wrong key"), (404, "no such model"), (400, "unknown option")])
def test_an_endpoint_that_refuses_the_key_the_model_or_an_option(train, section, code, cause):
    with chat_api(lambda _: (code, {}, {"error": cause})) as api:
        external = ["selfplay.constructor=external"] if section == "constructor" else []
        status, _, errors = train(f"{section}.url={api.url}", f"{section}.model=m", *external)
    assert (status, len(api.requests)) == (2, 1)
    assert cause in errors and f"{section}.url" in errors


def test_a_launch_is_refused_with_an_empty_account_and_not_with_a_rate_limit(tiny, tmp_path, capsys):
    cluster = parse_cluster({"account": "a", "container_image": "i", "mounts": ["/"]})
    with chat_api(lambda _: EMPTY_ACCOUNTS["moonshot"]) as api:
        settings = *babble(tmp_path, tiny("qwen3")), f"run.dir={tmp_path / 'run'}", f"data.cache={tmp_path}"
        settings += f"teacher.url={api.url}", "teacher.model=m"
        with pytest.raises(UserError, match="nothing left to spend"):
            checked_submission("training", settings, cluster)
        api.answer = lambda _: RATE_LIMITS["moonshot"]
        checked_submission("training", settings, cluster)
    assert "Too many requests" in capsys.readouterr().err


def test_a_teacher_that_answers_is_tried_once_and_one_that_only_thinks_is_named(train, capsys):
    with chat_api(lambda _: completion("<think>Let me", "length")) as api, pytest.raises(Started):
        train(f"teacher.url={api.url}", "teacher.model=m")
    assert len(api.requests) == 1
    assert "spent all of teacher.max_tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--documents", "0"], "--documents is 0"),
        (["--out", "absent/episodes.jsonl"], "Cannot write absent/episodes.jsonl"),
        (["--out", "corpus.jsonl"], "holds no episodes"),
        (["--report", "."], "Cannot write ."),
        (["run.replay=earlier"], "has no self-play"),
        (["model.path="], "model.path is not set"),
        (["selfplay.solver_reward=shorter"], "should be module:function"),
        (["selfplay.solver_reward=absent.py:f"], "does not load"),
        (["rollout.urls=[http://127.0.0.1:1]"], "No vLLM server is ready"),
    ],
)
def test_play_with_a_mistake(alive, tiny, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    status, _, errors = alive("play", *babble(tmp_path, tiny("qwen3")), *arguments)
    assert status == 2 and cause in errors


def test_a_port_that_another_server_has_or_is_about_to_have(alive, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ALIVE_KEY", "a key that is long enough")
    port = free_port()
    for taken in (lambda: socket.create_server(("127.0.0.1", port)), lambda: _claiming_port("127.0.0.1", port)):
        with taken():
            status, _, errors = alive("serve", *babble(tmp_path, tiny("qwen3")), "--port", port)
        assert status == 2 and f"port {port}" in errors and str(errno.EADDRINUSE) in errors
