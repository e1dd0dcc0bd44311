import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asking import USER, ask, backend, spec
from loopback import Server, error, text

from toolrail import Model, ModelError, UsageError
from toolrail.models import Request

QUOTA = error(429, {"error": {"code": "insufficient_quota", "message": "Quota exceeded."}})


def gemini(quota):
    return error(429, [{"error": {"message": "Quota.", "details": [{"quotaId": quota}]}}])


@pytest.mark.parametrize(
    ("provider", "reply", "words"),
    [
        ("openai", QUOTA, "balance"),
        ("qwen", QUOTA, "Tried 3"),
        ("glm", error(429, {"error": {"code": "1113"}}), "balance"),
        ("glm", error(429, {"error": {"code": "1302"}}), "Tried 3"),
        ("gemini", gemini("RequestsPerDay"), "daily quota"),
        ("gemini", gemini("RequestsPerMinute"), "Tried 3"),
        ("llamacpp", error(500, "template"), "template$"),
        ("llamacpp", error(503, "Loading model"), "Tried 3"),
        ("vllm", error(400, "needs --enable-auto-tool-choice"), "--tool-call-parser"),
    ],
)
def test_each_provider_has_its_own_passing_errors(provider, reply, words):
    with Server(lambda body: reply) as server, pytest.raises(ModelError, match=words):
        ask(backend(server, provider=provider))
    assert len(server.requests) == (3 if words == "Tried 3" else 1)


def test_identical_requests_from_several_loops_never_overlap():
    busy = threading.Lock()

    def jealous(body):
        if not busy.acquire(blocking=False):
            return error(409)
        time.sleep(0.03)
        busy.release()
        return "ok"

    with Server(jealous) as server, ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda _: ask(backend(server, retries=0)).text, range(5)))
    assert replies == ["ok"] * 5


def test_models_with_one_key_share_a_bucket():
    limit = {"requests_per_minute": 2, "on_limit": "fail"}
    with Server(lambda body: "ok") as server:
        for name in "ab":
            ask(backend(server, name, api_key="shared", **limit))
        with pytest.raises(ModelError, match="used up"):
            ask(backend(server, "c", api_key="shared", **limit))
        ask(backend(server, api_key="other", **limit))
    assert [body["model"] for body in server.requests] == ["a", "b", "m"]


def test_a_request_waits_for_the_tokens_that_the_last_one_used(caplog):
    caplog.set_level(logging.INFO, "toolrail.models")

    async def twice(model):
        await model.complete(Request(USER))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.complete(Request(USER)), 0.1)
        await model.aclose()

    with Server([text("ok", usage=(1100, 100))]) as server:
        asyncio.run(twice(backend(server, api_key="tokens", tokens_per_minute=600)))
    assert [50 < r.wait < 70 for r in caplog.records if hasattr(r, "wait")] == [True]


def test_fallbacks_are_asked_in_order_and_keep_their_own_keys():
    async def once(model, shown):
        reply = await model.complete(Request(USER), shown.append)
        await model.aclose()
        return reply.text

    shown = []
    with Server(lambda body: error(503)) as down, Server(["ok"]) as up:
        fallbacks = ["second", Model("third", base_url=up.url)]
        model = backend(down, api_key="first", retries=0, fallbacks=fallbacks)
        assert asyncio.run(once(model, shown)) == "ok"
    assert [body["model"] for body in down.requests + up.requests] == ["m", "second", "third"]
    assert (shown[:2], up.headers[0]["Authorization"]) == ([None, None], None)


def test_a_recursive_schema_is_written_out_with_its_limits():
    tool = spec("file", child={"$ref": "#"}, size={"type": "integer", "maximum": 9})
    with Server(["ok"]) as server:
        ask(backend(server, "ollama:m"), tools=[tool])
    level = server.requests[0]["tools"][0]["function"]["parameters"]
    for _ in range(3):
        assert level["properties"]["size"] == {"type": "integer", "description": "(maximum: 9)"}
        level = level["properties"]["child"]
    assert level == {"type": "object", "description": "(keys: child, size)"}


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"forcin": []}, "Did you mean 'forcing'"),
        ({"forcing": ["json"]}, "forcing.*'schema'"),
        ({"temperature": [1, 0]}, "temperature must"),
        ({"id_pattern": "("}, "regular expression"),
        ("ollama", "must be a Profile"),
    ],
)
def test_a_bad_profile_is_explained(profile, words):
    with pytest.raises(UsageError, match=words):
        Model("m", profile=profile)
