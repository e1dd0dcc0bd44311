"""What the tests of backends share."""

import asyncio

from toolrail.models import Model, Request, connect

USER = [{"role": "user", "content": "Is A7 in stock?"}]


def spec(name, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


STOCK = spec("stock", sku={"type": "string"})
QUOTE = spec("quote")


def backend(server, name="m", **settings):
    return connect(Model(name, base_url=server.url, **{"backoff": 0, **settings}))


def ask(model, messages=USER, **fields):
    async def once():
        try:
            return await model.complete(Request(messages, **fields))
        finally:
            await model.aclose()

    return asyncio.run(once())


def history(extra=None, call_extra=None):
    function = {"name": "stock", "arguments": '{"sku": "A7"}'}
    made = {"id": "a1b2c3d4e", "type": "function", "function": function, "extra": call_extra}
    return [
        *USER,
        {"role": "assistant", "content": None, "tool_calls": [made], "extra": extra},
        {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "3"},
    ]
