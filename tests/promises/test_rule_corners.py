"""Corners where two rules meet."""

from toolrail import Agent, Approve, Before, Flow, Force, Limit, ToolError, Undo, tool
from toolrail.testing import ScriptedModel, call


@tool(read_only=True)
def quote(item: str) -> dict:
    return {"offer": f"offer-{item}"}


@tool
def buy(offer: str) -> str:
    return "bought"


def outcomes(reply):
    return [(made.tool, *made.args.values(), made.status) for made in reply.calls]


def test_the_latest_result_is_the_one_that_came_last_even_if_it_was_asked_for_first(tmp_path):
    flow = Flow(
        "shop",
        tools=[quote, buy],
        edges=[Before(quote, buy, bind={"offer": "offer"}, within="latest")],
        guards=[Approve(quote, when=lambda made, _: made.args["item"] == "gold")],
    )
    model = ScriptedModel(
        call(quote, item="gold"),
        *(call(quote, item="tin"), "Tin is quoted."),
        "Gold is quoted.",
        *(call(buy, offer="offer-tin"), call(buy), call(quote, item="lead"), call(buy), "Done."),
    )
    with model, Agent(flow, model, db=tmp_path / "t.db") as agent:
        waiting = agent.run("Gold?", thread="t").pending[0]
        agent.run("And tin?", thread="t")
        agent.approve(waiting.id)
        assert outcomes(agent.run("Buy.", thread="t")) == [
            ("buy", "offer-tin", "refused"),
            ("buy", "offer-gold", "succeeded"),
            ("quote", "lead", "succeeded"),
            ("buy", "offer-lead", "succeeded"),
        ]


def test_reporting_a_withdrawal_does_not_break_a_streak(tmp_path):
    flow = Flow(
        "shop",
        tools=[quote, buy],
        edges=[Force(quote, buy, may_ask=True)],
        guards=[Limit(quote, in_a_row=1)],
    )
    model = ScriptedModel(
        call(quote, item="tin"), call("user_withdrew"), call(quote, item="lead"), "Done."
    )
    with model, Agent(flow, model, db=tmp_path / "t.db") as agent:
        assert outcomes(agent.run("Tin?")) == [
            ("quote", "tin", "succeeded"),
            ("user_withdrew", "succeeded"),
            ("quote", "lead", "refused"),
        ]


def test_an_undo_that_a_person_rejected_is_not_started_by_the_next_failure(tmp_path):
    refunds = []

    @tool
    def ship(address: str) -> str:
        raise ToolError("No carrier goes there.", final=True)

    @tool
    def refund() -> str:
        refunds.append("tried")
        raise ToolError("The bank is closed.")

    flow = Flow(
        "shop",
        tools=[buy, ship, refund],
        edges=[Before(buy, ship), Undo(buy, refund, if_fails=ship)],
    )
    model = ScriptedModel(
        *(call(buy, offer="tin"), call(ship, address="Oslo"), "It is not refunded."),
        *(call(ship, address="Rome"), "That failed too."),
    )
    with model, Agent(flow, model, db=tmp_path / "t.db") as agent:
        agent.reject(agent.run("Buy tin.", thread="t").pending[0].id)
        reply = agent.run("Try Rome.", thread="t")
    assert (reply.status, outcomes(reply)) == ("done", [("ship", "Rome", "failed")])
    assert refunds == ["tried"]
