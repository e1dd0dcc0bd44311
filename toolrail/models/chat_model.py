"""The backend for any LangChain chat model. Its own timeout and retries apply."""

import json
from dataclasses import replace
from typing import Any

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks

from toolrail.errors import ContextOverflowError, ModelError
from toolrail.models.assembling import Assembler
from toolrail.models.exchange import Completion, OnText, RawCall, Request, Usage
from toolrail.models.failures import is_overflow, quote
from toolrail.models.forcing import Forcing
from toolrail.models.langchain_messages import to_langchain
from toolrail.models.markup.live import LiveText
from toolrail.models.markup.recovery import recover
from toolrail.models.markup.scanning import Scanner
from toolrail.models.profiles import Way
from toolrail.models.replies import (
    CUT_OFF_REASONS,
    argument_text,
    encodable,
    read_completion,
    text_of,
)
from toolrail.models.ways import with_instruction

_LIMIT_FIELDS = ("max_tokens", "max_output_tokens", "num_predict")
_THINKING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")


class ChatModelBackend:
    """Asks a LangChain chat model through `bind_tools`."""

    def __init__(self, chat: BaseChatModel) -> None:
        self._streaming_chat: BaseChatModel | None = None
        if isinstance(chat, BaseChatModel):
            strict = (
                {"require_finish_signal": True} if hasattr(chat, "require_finish_signal") else {}
            )
            self._streaming_chat = chat.model_copy(update=strict)
            # When `ainvoke` streams, it completes cut-off arguments by guesswork.
            off = {"streaming": False} if getattr(chat, "streaming", False) else {}
            chat = chat.model_copy(update={"disable_streaming": True, **off})
        self._chat = chat
        self._scanner = Scanner()
        self._limit_field = next((name for name in _LIMIT_FIELDS if hasattr(chat, name)), None)
        self._forcing = Forcing(("tool_choice", "prompt"), patience=3)

    @property
    def max_tokens(self) -> int | None:
        limit = getattr(self._chat, self._limit_field) if self._limit_field else None
        return limit if isinstance(limit, int) and limit > 0 else None

    async def complete(self, request: Request, on_text: OnText | None = None) -> Completion:
        if request.force and request.tools:
            return await self._forcing.ask(request, lambda way: self._ask(request, way))
        if on_text is None or self._streaming_chat is None:
            return await self._ask(request, None)
        live = LiveText(on_text, request, self._scanner)
        try:
            completion = await self._stream(self._streaming_chat, request, live)
            if completion is None:
                live.withdraw()
                completion = await self._ask(request, None)
        except ModelError:
            live.withdraw()
            raise
        live.finish(completion.text)
        return completion

    async def aclose(self) -> None:
        """Leave the chat model's connections to its owner."""

    async def _ask(self, request: Request, way: Way | None) -> Completion:
        messages = request.messages
        if way == "prompt":
            messages = with_instruction(messages, request.tools)
        runnable = self._bound(self._chat, request, way)
        try:
            reply = await runnable.ainvoke(to_langchain(_encodable(messages)))
        except Exception as error:
            raise self._failure(error) from None
        return recover(_completion(reply), request, self._scanner)

    async def _stream(
        self, chat: BaseChatModel, request: Request, live: LiveText
    ) -> Completion | None:
        """A streamed reply, or `None` if it broke midway, which no chat model retries."""
        runnable = self._bound(chat, request, None)
        assembler = Assembler()
        chunks: list[AIMessage] = []
        try:
            async for chunk in runnable.astream(to_langchain(_encodable(request.messages))):
                chunks.append(chunk)
                live.add(assembler.add(_as_delta(chunk)))
        except ModelError:
            raise
        except Exception as error:
            if chunks:
                return None
            raise self._failure(error) from None
        if not chunks:
            return None
        return recover(_streamed(chunks, assembler), request, self._scanner)

    def _bound(self, chat: BaseChatModel, request: Request, way: Way | None) -> Any:
        tools = request.tools
        if request.max_tokens and self._limit_field and isinstance(chat, BaseChatModel):
            chat = chat.model_copy(update={self._limit_field: request.max_tokens})
        if not tools:
            return chat
        try:
            if way != "tool_choice":
                return chat.bind_tools(tools)
            choice = tools[0]["function"]["name"] if len(tools) == 1 else "any"
            return chat.bind_tools(tools, tool_choice=choice)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ModelError(
                f"{type(chat).__name__}.bind_tools failed ({quote(repr(error))}). "
                "Use a chat model that supports tool calling.",
                status=501,
            ) from None

    def _failure(self, error: Exception) -> ModelError:
        status = getattr(error, "status_code", None)
        words = f"{error} {getattr(error, 'body', None) or ''}"
        overflow = isinstance(error, exceptions.ContextOverflowError) or is_overflow(words)
        secrets = [
            secret
            for value in vars(self._chat).values()
            if hasattr(value, "get_secret_value") and (secret := value.get_secret_value())
        ]
        cause = quote(str(error), secrets)
        return (ContextOverflowError if overflow else ModelError)(
            f"{type(self._chat).__name__} failed with {type(error).__name__}: {cause}",
            status=status if isinstance(status, int) else None,
        )


def _encodable(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {**m, "content": encodable(m["content"])} if isinstance(m.get("content"), str) else m
        for m in messages
    ]


def _as_delta(chunk: AIMessage) -> dict[str, Any]:
    fragments = [
        {"index": c["index"], "id": c["id"], "name": c["name"], "arguments": c["args"]}
        for c in getattr(chunk, "tool_call_chunks", ())
    ]
    return {"choices": [{"delta": {"content": text_of(chunk.content), "tool_calls": fragments}}]}


def _streamed(chunks: list[AIMessage], assembler: Assembler) -> Completion:
    """The reply that chunks make, with calls from their raw fragments, not LangChain's guesses."""
    if not isinstance(chunks[0], AIMessageChunk):
        return _completion(chunks[0])
    rest = [
        AIMessageChunk(
            content=[] if isinstance(c.content, str) else c.content,
            additional_kwargs={k: v for k, v in c.additional_kwargs.items() if "reasoning" in k},
            usage_metadata=c.usage_metadata,
        )
        for c in chunks
    ]
    assembled = read_completion(assembler.body())
    return replace(
        _completion(add_ai_message_chunks(*rest)),
        text=assembled.text,
        calls=assembled.calls,
        cut_off=any(map(_cut_off, chunks)),
    )


def _cut_off(reply: BaseMessage) -> bool:
    keys = ("finish_reason", "stop_reason", "done_reason")
    return any(str(reply.response_metadata.get(key)).lower() in CUT_OFF_REASONS for key in keys)


def _completion(reply: AIMessage) -> Completion:
    calls = [RawCall(call["name"], argument_text(call["args"])) for call in reply.tool_calls]
    calls += [RawCall(c["name"] or "", argument_text(c["args"])) for c in reply.invalid_tool_calls]
    usage = reply.usage_metadata
    return Completion(
        text=text_of(reply.content),
        calls=tuple(calls),
        usage=Usage(usage["input_tokens"], usage["output_tokens"], 1) if usage else Usage(0, 0, 1),
        cut_off=_cut_off(reply),
        extra=_kept(reply),
    )


def _kept(reply: AIMessage) -> dict[str, Any] | None:
    """Reasoning that the chat model may want back, as JSON data."""
    blocks = [b for b in reply.content if isinstance(b, dict) and b.get("type") in _THINKING_BLOCKS]
    fields = {key: value for key, value in reply.additional_kwargs.items() if "reasoning" in key}
    if not blocks and not fields:
        return None
    kept = {"blocks": blocks, "additional_kwargs": fields}
    return {"langchain": json.loads(json.dumps(kept, default=str))}
