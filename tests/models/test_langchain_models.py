import asyncio

import httpx2
import pytest
from asking import STOCK, USER, ask, backend, history
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from loopback import Server, calls, error, text

from toolrail.errors import ContextOverflowError, ModelError
from toolrail.models import RawCall, Request, Usage, connect


class Listener(BaseCallbackHandler):
    def on_chat_model_start(self, serialized, messages, **details):
        self.prompt, self.details = messages[0], (serialized, details)

    def on_llm_end(self, response, **details):
        self.reply = response.generations[0][0].message


def test_a_callback_handler_sees_prompt_and_reply_and_changes_nothing():
    listener = Listener()

    async def step(request):
        try:
            return await model.complete(request)
        finally:
            await model.aclose()

    with Server(lambda body: calls(("stock", {"sku": "A7"}), ("stock", "[1"))) as server:
        model = backend(server, api_key="sk-12345678")
        request = Request(history(), [STOCK], force=True)
        heard = asyncio.run(RunnableLambda(step).ainvoke(request, {"callbacks": [listener]}))
        assert heard == asyncio.run(step(request))
    assert server.requests[0] == server.requests[1]
    assert [message.type for message in listener.prompt] == ["human", "ai", "tool"]
    assert listener.reply.tool_calls[0]["args"] == {"sku": "A7"}
    assert listener.reply.invalid_tool_calls[0]["args"] == "[1"
    assert listener.reply.usage_metadata["total_tokens"] == 15
    assert "sk-12345678" not in repr(listener.details)


def ask_chat_model(server, request):
    async def once():
        async with httpx2.AsyncClient() as client:
            chat = ChatOpenAI(
                model="m",
                base_url=server.url,
                api_key="sk-12345678",
                max_retries=0,
                streaming=True,
                http_async_client=client,
            )
            return await connect(chat).complete(request)

    return asyncio.run(once())


def test_a_chat_model_is_forced_and_keeps_broken_arguments():
    with Server([calls(("stock", {"sku": "A7"}), ("stock", '{"sku":"A'), finish="length")]) as s:
        reply = ask_chat_model(s, Request(history(), [STOCK], force=True, max_tokens=9))
    assert reply.calls == (RawCall("stock", '{"sku": "A7"}'), RawCall("stock", '{"sku":"A'))
    assert (reply.cut_off, reply.usage) == (True, Usage(10, 5, 1))
    assert s.requests[0]["tool_choice"]["function"] == {"name": "stock"}
    assert s.requests[0]["max_completion_tokens"] == 9


def test_a_chat_model_steps_down_when_forcing_is_refused():
    with Server([error(400), text("No.")]) as server:
        assert ask_chat_model(server, Request(USER, [STOCK], force=True)).text == "No."
    assert "call the tool stock" in server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(401, "bad key sk-12345678"), ModelError),
        (error(200, {"choices": []}), ModelError),
        (error(400, "Prompt exceeds max length"), ContextOverflowError),
    ],
)
def test_a_chat_model_fails_with_model_errors(reply, kind):
    with Server([reply]) as server, pytest.raises(ModelError) as caught:
        ask_chat_model(server, Request(USER))
    assert type(caught.value) is kind
    assert "sk-12345678" not in str(caught.value)


def test_a_chat_model_without_tool_calling_is_explained():
    with pytest.raises(ModelError, match="supports tool calling"):
        ask(connect(FakeListChatModel(responses=["hi"])), tools=[STOCK])
