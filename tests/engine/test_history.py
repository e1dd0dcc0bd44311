"""What callbacks can ask about the user's words, and about several tools at once."""

from travel import Agency

from toolrail import Agent, Approve, Check
from toolrail.testing import ScriptedModel, call


def test_the_users_words_are_all_there_after_summaries_and_a_restart(db):
    seen = []

    def listen(_, history):
        seen.extend([history.user_messages(), history.user_messages(last=1)])

    flow = Agency().flow(guards=[Check("search", listen)])
    texts = [f"Message {n}. " + "More words. " * 80 for n in range(14)]
    model = ScriptedModel(*["Noted."] * 13, call("search", city="Rome"), "Found.")
    for some in (texts[:-1], texts[-1:]):
        with Agent(flow, model, db=db, context_tokens=2500) as agent:
            for text in some:
                agent.run(text, thread="anna")
    assert any(request.purpose == "summary" for request in model.requests)
    assert seen == [texts, texts[-1:]]


def test_several_tools_come_in_the_order_in_which_they_ran(tmp_path):
    seen = []

    def look(_, history):
        tools = ["book_flight", "find_customer"]
        seen.extend([[c.tool for c in history.calls(tools)], history.latest(tools)])
        seen.append(history.results(tools, no="F1"))

    flow = Agency().flow(guards=[Approve("book_flight"), Check("search", look)])
    model = ScriptedModel(
        call("find_customer", email="a"),
        [call("book_flight", no="F1"), call("find_customer", email="b")],
        call("search", city="Rome"),
        "Done.",
    )
    with Agent(flow, model, db=tmp_path / "t.db") as agent:
        agent.approve(agent.run("Go.").pending[0].id)
    order = {"order_id": "O1"}
    assert seen == [["find_customer", "find_customer", "book_flight"], order, [order]]
