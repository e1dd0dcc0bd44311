import pytest
from asking import QUOTE, STOCK, ask, backend, history, spec
from jsonschema import Draft202012Validator
from loopback import Server, calls, error, text

from toolrail.errors import ModelError
from toolrail.models import RawCall

CALL = calls(("stock", {"sku": "A7"}))
JSON = text('{"sku": "A7"}')
WANTED = (RawCall("stock", '{"sku": "A7"}'),)


def way(body):
    if "tool_choice" in body:
        return "required" if body["tool_choice"] == "required" else "named"
    return "schema" if "response_format" in body else "prompt"


def ways(server):
    assert server.invalid == []
    return [way(body) for body in server.requests]


def force(model, attempt=0, tools=(STOCK,), **fields):
    return ask(model, tools=list(tools), force=True, attempt=attempt, **fields)


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ("openai", ["named", "required"]),
        ("llamacpp", ["schema", "schema"]),
        ("qwen", ["named", "schema"]),
        ("ollama", ["schema", "schema"]),
        ("glm", ["prompt", "prompt"]),
    ],
)
def test_each_profile_starts_with_its_best_way(provider, expected):
    with Server([CALL, CALL]) as server:
        model = backend(server, provider=provider)
        assert force(model).calls == force(model, tools=[STOCK, QUOTE]).calls == WANTED
    assert ways(server) == expected


def test_refused_ways_are_passed_over_and_remembered():
    with Server(lambda body: CALL if way(body) == "prompt" else error(400)) as server:
        model = backend(server)
        assert force(model).calls == force(model).calls == WANTED
    assert ways(server) == ["named", "schema", "prompt", "prompt"]


def test_a_request_that_is_bad_anyway_costs_no_way():
    with Server([error(400)] * 3 + [CALL]) as server:
        model = backend(server)
        with pytest.raises(ModelError):
            force(model)
        force(model)
    assert ways(server)[-1] == "named"


@pytest.mark.parametrize(("provider", "steps"), [("generic", 1), ("openai", 3)])
def test_an_ignored_way_is_given_up_when_patience_ends(provider, steps):
    with Server(lambda body: JSON if way(body) == "schema" else text("No.")) as server:
        model = backend(server, provider=provider)
        for _ in range(steps):
            assert force(model).text == "No."
            assert force(model, 1).calls == WANTED
        force(model)
    assert ways(server) == ["named", "schema"] * steps + ["schema"]


def test_a_model_that_obeys_nothing_meets_every_way_and_costs_none():
    with Server(lambda body: calls(("purchase", {}))) as server:
        model = backend(server)
        for attempt in (0, 1, 2, 3, 0):
            force(model, attempt)
    assert ways(server) == ["named", "schema", "prompt", "named", "named"]


@pytest.mark.parametrize("first", [text('{"sku": 1}'), text("Well", finish="length")])
def test_bad_arguments_or_a_cut_off_do_not_step_down(first):
    with Server([first, JSON]) as server:
        model = backend(server, "ollama:m")
        force(model)
        force(model, 1)
    assert ways(server) == ["schema", "schema"]


@pytest.mark.parametrize(
    ("content", "tools", "expected"),
    [
        ('```json\n{"sku": "A7"}\n```', [STOCK], WANTED),
        ('{"name": "stock", "arguments": {"sku": "A7"}}', [STOCK], WANTED),
        ('{"name": "stock", "arguments": {"sku": "A7"}}', [QUOTE, STOCK], WANTED),
        ('{"sku": "A', [STOCK], (RawCall("stock", '{"sku": "A'),)),
        ('{"sku": "A7"}', [QUOTE, STOCK], ()),
        ("Which item?", [STOCK], ()),
    ],
)
def test_json_becomes_a_call_and_prose_stays_text(content, tools, expected):
    with Server([text(content)]) as server:
        reply = force(backend(server, "ollama:m"), tools=tools)
    assert (reply.calls, reply.text) == (expected, "" if expected else content)


def test_the_step_is_described_last_with_the_request_repeated():
    messages = history()
    with Server([JSON]) as server:
        force(backend(server, "ollama:m"), messages=messages)
    *earlier, last = server.requests[0]["messages"]
    assert len(earlier) == len(messages) == 3
    assert "stock(sku?: string)\nDoes stock." in last["content"]
    assert last["content"].endswith("Is A7 in stock?")


def test_references_hold_inside_the_schema_for_several_tools():
    def with_definition(name, kind):
        tool = spec(name, x={"$ref": "#/$defs/X"}, more={"$ref": "#"})
        tool["function"]["parameters"]["$defs"] = {"X": {"type": kind}}
        return tool

    with Server([JSON]) as server:
        tools = [with_definition("a", "string"), with_definition("b", "integer")]
        force(backend(server, "ollama:m"), tools=tools)
    fits = Draft202012Validator(server.requests[0]["response_format"]["json_schema"]["schema"])
    assert fits.is_valid({"name": "b", "arguments": {"x": 1, "more": {"x": 2}}})
    assert not fits.is_valid({"name": "a", "arguments": {"more": {"x": 2}}})
