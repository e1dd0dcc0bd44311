import datetime

import openai
import pytest
from asking import STOCK, USER, ask, history, spec
from loopback import Server, calls, request_problems

from toolrail.errors import ModelError, UsageError
from toolrail.models import RawCall
from toolrail.testing import ScriptedModel, ScriptError, call, raw_call


def test_every_kind_of_step():
    def stock(): ...

    steps = [
        call(stock, tool=datetime.date(2030, 3, 1)),
        [call("a"), raw_call("b", "{")],
        ModelError("down"),
        lambda request: request.messages[-1]["content"],
    ]
    with ScriptedModel(steps) as model:
        assert ask(model).calls == (RawCall("stock", '{"tool": "2030-03-01"}'),)
        assert ask(model, purpose="summary").text
        assert ask(model).calls == (RawCall("a", "{}"), RawCall("b", "{"))
        with pytest.raises(ModelError, match="down"):
            ask(model)
        assert ask(model).text == USER[0]["content"]
    assert len(model.requests) == 5


def test_an_extra_request_fails_even_if_swallowed():
    model = ScriptedModel()
    with pytest.raises(ScriptError, match="no step left"):
        ask(model)
    with pytest.raises(AssertionError, match="no step left"):
        model.assert_done()


def test_unused_steps_fail_but_hide_no_other_error():
    with pytest.raises(ScriptError, match="1 of 1 steps"), ScriptedModel("hi"):
        pass
    with pytest.raises(KeyError), ScriptedModel("hi"):
        raise KeyError


def test_a_bad_step_is_refused_at_once():
    with pytest.raises(UsageError, match="A step is"):
        ScriptedModel("hi", {"name": "stock"})


def wire_history(arguments="{}"):
    user, assistant, result = history()
    del assistant["extra"], assistant["tool_calls"][0]["extra"]
    assistant["tool_calls"][0]["function"]["arguments"] = arguments
    return [user, assistant, result]


ASKED, CALLED, RESULT = wire_history()


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [ASKED, CALLED],
        [ASKED, RESULT],
        [ASKED, CALLED, ASKED, RESULT],
        [ASKED, CALLED, RESULT, RESULT],
        [ASKED, CALLED, RESULT, CALLED, RESULT],
        [ASKED, {"role": "system", "content": "x"}, ASKED],
        wire_history("[1]"),
    ],
)
def test_both_stand_ins_refuse_an_invalid_history(messages):
    assert request_problems({"messages": messages})
    with pytest.raises(ScriptError, match="invalid"):
        ask(ScriptedModel("hi"), messages)


@pytest.mark.parametrize(
    "fault",
    [
        {"tools": []},
        {"tools": [STOCK, STOCK]},
        {"tools": [spec("a.b")]},
        {"tools": [spec("a", x={"type": "dict"})]},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}},
        {"messages": history()},
    ],
)
def test_the_server_finds_each_fault(fault):
    body = {"messages": wire_history(), "tools": [STOCK]}
    assert request_problems(body) == []
    assert request_problems(body | fault)


def test_the_server_streams_what_the_sdk_can_read():
    with (
        Server([calls(("stock", {"sku": "A7"}), content="Let me look.")]) as server,
        openai.OpenAI(base_url=server.url, api_key="none") as client,
        client.chat.completions.stream(model="m", messages=USER) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Let me look."
    assert message.tool_calls[0].function.arguments == '{"sku": "A7"}'
