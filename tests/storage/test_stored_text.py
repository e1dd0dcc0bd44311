"""What a text column or a checkpoint can't take as it is is stored all the same."""

from typing import Any

import pytest
import till

from toolrail import Agent, Approve, Flow, Force, ToolError, tool
from toolrail.testing import ScriptedModel, call, raw_call

NUL = "a\0b"
ODD = "a\0b \ud800 \\\udfff \\u0000 😀 '%s' :name"


@tool
def echo(value: Any) -> dict:
    """Give a value back."""
    return {"value": value}


@tool
def fail() -> None:
    """Fail."""
    raise ToolError(ODD)


def test_messages_arguments_results_and_reasons(db):
    flow = Flow("odd", tools=[echo, fail])
    steps = [
        call(echo, value={NUL: NUL}),
        call(echo, value=ODD),
        call(fail),
        raw_call(ODD, "{}"),
        ODD,
    ]
    with Agent(flow, ScriptedModel(steps), db=db) as agent:
        assert agent.run(ODD, thread="t", context={"note": ODD}).text == ODD
    with Agent(flow, ScriptedModel("Done."), db=db) as agent:
        messages = agent.messages("t")
        assert messages[0]["content"] == messages[-1]["content"] == ODD
        echoed, odd, failed, made_up = agent.calls("t")
        assert echoed.args == echoed.result == {"value": {NUL: NUL}}
        assert odd.args == odd.result == {"value": ODD}
        assert failed.reason == ODD
        assert (made_up.tool, made_up.status) == (ODD, "refused")
        assert agent.run("more", thread="t").text == "Done."


@pytest.mark.parametrize("value", [ODD, 10**30], ids=["text", "number"])
def test_pending_approvals_and_decisions(db, value):
    @tool(read_only=True)
    def look() -> dict:
        """Find a value."""
        return {"value": value}

    edges = [Force(look, echo, bind={"value": "value"})]
    flow = Flow("odd", tools=[look, echo], edges=edges, guards=[Approve(echo)])
    with Agent(flow, ScriptedModel([call(look)] * 2), db=db) as agent:
        assert [agent.run("go", thread=name).status for name in "ab"] == ["waiting"] * 2
    with Agent(flow, till.model(), db=db) as agent:
        first, second = agent.pending()
        assert first.args == {"value": value}
        [pause] = agent.graph.get_state({"configurable": {"thread_id": "a"}}).interrupts
        assert pause.value["pending"][0]["args"] == {"value": value}
        agent.approve(first.id, by=ODD)
        agent.reject(second.id, reason=ODD, by=ODD)
        assert [made.result for made in agent.calls("a")] == [{"value": value}] * 2
        assert ODD in agent.calls("b")[1].reason
