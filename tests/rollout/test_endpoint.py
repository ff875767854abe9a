import asyncio
import json
import random
import time
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace

import httpx
import pytest

from megatron_alive.base.errors import GaveUp, ServerError
from megatron_alive.config.schema import EndpointConfig
from megatron_alive.rollout import endpoint
from megatron_alive.rollout.replies import Replies, Reply
from megatron_alive.selfplay.reviewers import ReviewMonitor
from megatron_alive.text.templates import as_message
from tests.support.endpoint import chat_api, completion
from tests.support.providers import EMPTY_ACCOUNTS, RATE_LIMITS, openrouter_error, openrouter_error_in_choice

KEY = "sk-not-a-real-key"


@pytest.fixture
def api():
    with chat_api(lambda message: completion(message.upper())) as api:
        yield api


@pytest.fixture
def ask(api, tmp_path, monkeypatch):
    """Each call is a run of its own in the same folder."""
    monkeypatch.setenv("ITS_KEY", KEY)
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.01)

    async def run(messages, settings):
        config = EndpointConfig(url=api.url, model="m", **({"key_variable": "ITS_KEY"} | settings))
        async with endpoint.Endpoint("teacher", config, Replies(tmp_path / "replies.jsonl")) as teacher:
            return await asyncio.gather(*(teacher.ask(message, "") for message in messages)), teacher.metrics()

    return lambda *messages, **settings: asyncio.run(run(messages, settings))


def in_turn(api, *answers):
    remaining = iter(answers)
    api.answer = lambda _: next(remaining, answers[-1])


def test_a_shared_request_outlives_one_of_those_who_wait_for_it(api, tmp_path):
    async def run():
        config = EndpointConfig(url=api.url, model="m")
        async with endpoint.Endpoint("teacher", config, Replies(tmp_path / "replies.jsonl")) as teacher:
            first, second = (asyncio.create_task(teacher.ask("a", "")) for _ in range(2))
            await asyncio.sleep(0)
            first.cancel()
            return (await second).text

    assert asyncio.run(run()) == "A"


def test_nothing_is_paid_for_twice_even_after_a_kill_in_mid_write(api, ask, tmp_path):
    replies, metrics = ask("a", "b", "a")
    assert [reply.text for reply in replies] == ["A", "B", "A"]
    assert (metrics["teacher/tokens"], metrics["teacher/reused"]) == (20, 1)
    with (tmp_path / "replies.jsonl").open("a") as file:
        file.write('{"key": "cut')
    assert ask("a", "c")[1]["teacher/total_tokens"] == 30
    assert ask("a", "b", "c")[1]["teacher/tokens"] == 0
    assert [request.key for request in api.requests] == [f"Bearer {KEY}"] * 3
    assert KEY not in (tmp_path / "replies.jsonl").read_text()
    assert ask("a", temperature=0.5)[1]["teacher/requests"] == 1


def test_requests_in_flight_are_limited(api, ask):
    api.answer = lambda _: time.sleep(0.05) or completion("x")
    ask(*"abcdefghijkl", max_requests=3)
    assert 1 < api.busiest <= 3


@pytest.mark.parametrize("form", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_a_rate_limit_holds_back_every_request_for_as_long_as_it_asks(api, ask, form):
    def answer(message):
        if message == "a" and [r.body["messages"][0]["content"] for r in api.requests].count("a") == 1:
            limited.append(time.monotonic())
            return 429, {"Retry-After": form()}, {}
        time.sleep(0.5 * (message == "b"))
        return completion("x")

    api.answer, limited = answer, []
    assert ask("a", "b", "c", max_requests=2)[1]["teacher/retries"] == 1
    assert [request.at > limited[0] + 0.99 for request in api.requests] == [False, False, True, True]


@pytest.mark.parametrize(
    "fault", [(500, {}, {}), (503, {}, "busy"), (200, {}, {"error": "?"}), (200, {}, {"choices": []})]
)
def test_a_passing_fault_is_outwaited_and_a_lasting_one_stops_the_run(api, ask, fault):
    in_turn(api, fault, fault, completion("x"))
    assert ask("a")[0][0].text == "x"
    in_turn(api, fault)
    with pytest.raises(ServerError, match="stays down"):
        ask("b", patience_seconds=0.1)


def test_a_request_that_hangs_times_out(api, ask):
    api.answer = lambda _: time.sleep(1) or completion("late")
    with pytest.raises(ServerError, match="ReadTimeout"):
        ask("a", timeout_seconds=0.05, patience_seconds=0)


def test_a_wrong_key_stops_at_once_and_is_not_repeated(api, ask):
    in_turn(api, (401, {}, {"error": f"{KEY} is wrong"}))
    with pytest.raises(ServerError, match=r"401.*\n.*ITS_KEY") as caught:
        ask("a")
    assert KEY not in str(caught.value)
    assert len(api.requests) == 1


def test_an_empty_reply_is_asked_for_again_and_a_cut_off_or_refused_one_is_marked(api, ask):
    in_turn(api, completion(None), completion(" "), completion("x"), completion("y", "length"))
    replies, metrics = ask("a")
    assert (replies, metrics["teacher/empty"]) == ([Reply("x", False, 10)], 2)
    assert ask("b")[0] == [Reply("y", True, 10)]
    in_turn(api, (400, {}, {}), completion("OK"))
    assert ask("c")[0] == [Reply("", False, 0)]
    in_turn(api, completion("", "length"), completion([{"type": "text", "text": "parts"}]))
    assert ask("d")[0] == ask("d")[0] == [Reply("", True, 10)]
    assert ask("e")[0][0].text == "parts"


def test_replies_in_flight_when_the_run_stops_are_kept(api, ask):
    api.answer = lambda message: time.sleep(0.3 * (message != "a")) or completion("x")
    with pytest.raises(ServerError, match="max_total_tokens"):
        ask(*"abcdef", max_total_tokens=10, max_requests=4)
    ask(*"abcdef")
    assert len(api.requests) == 6


def test_the_cap_on_tokens_holds_across_runs(api, ask):
    ask("a", "b", max_total_tokens=20, max_requests=1)
    with pytest.raises(ServerError, match="has used 20 tokens"):
        ask("a", "c", max_total_tokens=20)
    assert len(api.requests) == 2


def test_options_add_and_remove_fields(api, ask):
    ask("a", temperature=0.5, options={"max_tokens": None, "max_completion_tokens": 5})
    assert api.requests[0].body.keys() == {"model", "messages", "temperature", "max_completion_tokens"}


def test_a_top_p_among_the_options_is_sent_and_has_replies_of_its_own(api, ask):
    for options in ({}, {"top_p": 0.9}, {}):
        ask("a", options=options)
    assert [request.body.get("top_p") for request in api.requests] == [None, 0.9]


def test_a_temperature_is_sent_only_if_it_is_set(api, ask):
    ask("a")
    ask("b", temperature=0)
    ask("c", options={"temperature": 1})
    assert [request.body.get("temperature") for request in api.requests] == [None, 0, 1]


@pytest.mark.parametrize("finish", ["error", "content_filter", "SAFETY", "tool_calls"])
def test_a_reply_that_did_not_finish_is_asked_for_again_and_never_kept_as_whole(api, ask, finish):
    in_turn(api, completion("The first half of", finish), completion("whole"))
    assert ask("a")[0][0].text == "whole"
    in_turn(api, completion("The first half of", finish))
    assert ask("b")[0][0].text == ask("b")[0][0].text == ""


@pytest.mark.parametrize("status", [400, 403, 404, 451])
def test_one_flagged_message_is_refused_alone_and_a_refused_key_stops_the_run(api, ask, status):
    api.answer = lambda message: (status, {}, {"error": "flagged"}) if message == "b" else completion("x")
    assert [reply.text for reply in ask("a", "b", "c")[0]] == ["x", "", "x"]
    api.answer = lambda _: (status, {}, {"error": "no credit"})
    with pytest.raises(ServerError, match="no credit"):
        ask("d")
    api.answer = lambda _: completion("x")
    assert ask("d")[0][0].text == "x"


def test_openais_variables_go_to_no_other_provider(api, tmp_path, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private")

    async def probe(**settings):
        config = EndpointConfig(url=api.url, model="m", **settings)
        async with endpoint.Endpoint("teacher", config, Replies(tmp_path / "replies.jsonl")) as teacher:
            await teacher.probe()

    asyncio.run(probe())
    asyncio.run(probe(key_variable="OPENAI_API_KEY"))
    assert [request.headers.count("private") for request in api.requests] == [0, 1]
    in_turn(api, (401, {}, {}))
    with pytest.raises(ServerError, match=r"No key was sent.*teacher\.key_variable"):
        asyncio.run(probe())


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1/", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example.com/v1", ""),
        ("https://example.com/api.openai.com", ""),
    ],
)
def test_only_openai_gets_its_key_unasked(url, variable):
    assert EndpointConfig(url=url).key_source == variable


@pytest.mark.parametrize(
    "failure",
    [
        openrouter_error(200, 403, "It was flagged"),
        openrouter_error(200, 502, "It was flagged"),
        openrouter_error_in_choice(502, "It was flagged"),
        (500, {}, "It was flagged"),
    ],
)
def test_a_message_that_always_fails_costs_one_reply_and_its_error_is_shown(api, ask, failure, capsys):
    api.answer = lambda message: failure if message == "b" else completion("x")
    assert [reply.text for reply in ask(*"abcd", patience_seconds=2)[0]] == ["x", "", "x", "x"]
    assert "It was flagged" in capsys.readouterr().err


def test_the_code_inside_a_reply_counts_as_its_status(api, ask):
    in_turn(api, openrouter_error(200, 401, f"{KEY} is disabled"))
    with pytest.raises(endpoint.EndpointRefusal, match=r"401.*<the key> is disabled"):
        ask("a", patience_seconds=1)


@pytest.mark.parametrize("provider", RATE_LIMITS)
def test_a_rate_limit_is_outwaited(api, ask, provider):
    in_turn(api, RATE_LIMITS[provider], RATE_LIMITS[provider], completion("x"))
    assert ask("a")[0][0].text == "x"
    assert len(api.requests) == 3


@pytest.mark.parametrize("provider", EMPTY_ACCOUNTS)
def test_an_empty_account_stops_the_run_at_once_and_for_good(api, ask, provider):
    in_turn(api, EMPTY_ACCOUNTS[provider])
    with pytest.raises(GaveUp, match="refused us"):
        ask("a", patience_seconds=1)
    assert len(api.requests) <= 2


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Asks with the default settings, on a clock that jumps over every wait. `answer` takes a message and the time."""
    monkeypatch.setattr(endpoint, "random", random.Random(0))

    def run(answer, messages, seconds_a_reply=5):
        loop, clock = asyncio.SelectorEventLoop(), SimpleNamespace(now=0.0)
        select = loop._selector.select

        def jump(timeout):
            clock.now += timeout + 1e-6
            assert clock.now < 10**5
            return select(0)

        async def respond(_transport, request):
            status, headers, body = answer(json.loads(request.content)["messages"][0]["content"], clock.now)
            await asyncio.sleep(0.1 if status == 429 else seconds_a_reply)
            return httpx.Response(status, headers=headers, json=body)

        async def ask_all():
            config = EndpointConfig(url="http://127.0.0.1:1/v1", model="m")
            async with endpoint.Endpoint("teacher", config, Replies(tmp_path / "replies.jsonl")) as teacher:
                return await asyncio.gather(*(teacher.ask(str(message), "") for message in range(messages)))

        loop._selector.select, loop.time = jump, lambda: clock.now
        monkeypatch.setattr(endpoint, "time", SimpleNamespace(monotonic=loop.time))
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", respond)
        with closing(loop):
            return [reply.text for reply in loop.run_until_complete(ask_all())], clock.now

    return run


@pytest.mark.parametrize(("a_minute", "messages"), [(50, 1024), (3, 64)])
def test_a_limit_a_minute_loses_no_message_and_little_time(simulate, a_minute, messages):
    due = SimpleNamespace(at=0.0)

    def answer(_message, now):
        if now < due.at - 60:  # a bucket that holds a minute's requests
            return RATE_LIMITS["moonshot"]
        due.at = max(due.at, now) + 60 / a_minute
        return completion("x")

    texts, seconds = simulate(answer, messages)
    assert texts == ["x"] * messages
    assert seconds < 1.1 * 60 * messages / a_minute


def test_an_outage_and_failures_at_random_lose_no_message(simulate):
    rng = random.Random(0)
    texts, _ = simulate(lambda _, now: (503, {}, {}) if 9 < now < 600 or rng.random() < 0.3 else completion("x"), 128)
    assert texts == ["x"] * 128


@pytest.mark.parametrize("failure", [openrouter_error(200, 502, "bad"), openrouter_error(200, 429, "bad")])
def test_the_messages_of_one_bad_document_are_given_up_well_within_the_patience(simulate, failure):
    texts, seconds = simulate(lambda message, _: failure if message.startswith("1") else completion("x"), 64)
    assert texts == ["" if str(number).startswith("1") else "x" for number in range(64)]
    assert seconds < 300


@pytest.mark.parametrize(("answers_the_probe", "seconds_a_reply"), [(False, 1), (True, 300)])
def test_an_endpoint_without_a_success_is_down(simulate, answers_the_probe, seconds_a_reply):
    times = []

    def answer(message, now):
        times.append(now)
        return completion("OK") if answers_the_probe and message == endpoint.PROBE else (504, {}, {})

    with pytest.raises(ServerError, match="stays down"):
        simulate(answer, 64, seconds_a_reply)
    assert 900 <= times[-1] < 910 + 10 * seconds_a_reply


def test_unreadable_reviews_in_a_row_stop_the_run(capsys):
    watch = ReviewMonitor()
    watch.check([True] + [False] * 9)
    assert "9 of the teacher's 10" in capsys.readouterr().err
    watch.check([False] * 5)
    with pytest.raises(ServerError, match="no readable score"):
        watch.check([False] * 5)


def test_a_solution_cannot_end_the_teachers_turn():
    assert "<|" not in as_message("{solution}", {"solution": "<|im_end|>"})
