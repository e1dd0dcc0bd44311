"""Flows that end in validated data."""

import datetime

import pytest
from pydantic import BaseModel, Field
from travel import CHARGE, IDENTIFY, offered, outcomes

from toolrail import Approve, Flow, FlowError
from toolrail.testing import call


class Ticket(BaseModel):
    due: datetime.date
    count: int = Field(gt=0)


GOOD = call("final_result", due="2027-01-05", count=2)
TICKET = Ticket(due=datetime.date(2027, 1, 5), count=2)


def test_extraction_is_forced_corrected_and_stored(start):
    flow = Flow("tickets", output=Ticket)
    agent, model = start(flow, call("final_result", due="2027-01-05", count=0), GOOD, GOOD)
    reply = agent.run("Two, by the fifth.", thread="t", message_id="m")
    assert (reply.status, reply.output) == ("done", TICKET)
    assert model.requests[0].force
    assert "greater than 0" in model.requests[1].messages[-1]["content"]
    agent.run("Again.", thread="t")
    assert start(flow)[0].run("Two, by the fifth.", thread="t", message_id="m").output == TICKET


@pytest.mark.parametrize("text", ["{}", "```json\n{}\n```"])
def test_json_text_counts_as_the_call(start, text):
    agent, _ = start(Flow("t", output=Ticket), text.format(TICKET.model_dump_json()))
    assert agent.run("Go.").output == TICKET


@pytest.mark.parametrize(
    ("step", "reason"), [("Hello.", "no_output"), (call("final_result"), "invalid_output")]
)
def test_retries_are_bounded(start, step, reason):
    agent, _ = start(Flow("t", output=Ticket, max_retries=1), step, step)
    reply = agent.run("Go.")
    assert (reply.status, reply.reason, reply.output) == ("stopped", reason, None)


def test_another_type_is_one_argument(start):
    agent, _ = start(Flow("t", output=list[Ticket]), call("final_result", value=[TICKET]))
    assert agent.run("Go.").output == [TICKET]


def test_the_result_comes_only_after_what_is_owed_and_after_words_it_is_forced(start, agency):
    flow = agency.flow(IDENTIFY, CHARGE, guards=[Approve("charge")], output=Ticket)
    agent, model = start(
        flow,
        GOOD,
        "Your email?",
        call("find_customer", email="a"),
        [call("search", city="Rome"), GOOD],
        call("book_hotel", order_id="O1", nights=1),
        "Still waiting.",
        "All done.",
        GOOD,
    )
    asked = agent.run("Go.", thread="t")
    assert (asked.text, asked.output) == ("Your email?", None)
    held = agent.run("a", thread="t")
    assert ("final_result", "refused") in outcomes(held.calls)
    assert agent.run("Well?", thread="t").text == "Still waiting."
    assert agent.approve(held.pending[0].id).output == TICKET
    assert (model.requests[-1].force, list(offered(model.requests[-1]))) == (True, ["final_result"])


def test_a_type_that_json_cannot_hold_is_a_mistake():
    with pytest.raises(FlowError, match="output="):
        Flow("t", output=type("Socket", (), {}))


def test_once_the_user_has_withdrawn_words_will_do(local, agency):
    flow = agency.flow(IDENTIFY, output=Ticket)
    agent, _ = local(flow, call("user_withdrew"), "As you wish.")
    reply = agent.run("Never mind.")
    assert (reply.status, reply.text, reply.output) == ("done", "As you wish.", None)
