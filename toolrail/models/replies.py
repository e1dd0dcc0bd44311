"""Reading a chat completion, however oddly a server writes it."""

import json
import re
from typing import Any

from toolrail.errors import ContextOverflowError, ModelError
from toolrail.models.exchange import Completion, RawCall, Usage
from toolrail.models.failures import PassingError

_SURROGATE = re.compile("[\ud800-\udfff]")
_KEPT_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
CUT_OFF_REASONS = frozenset({"length", "model_length", "max_tokens"})
_FILTERED = {"sensitive", "content_filter"}
_BROKEN_OFF = {"network_error", "insufficient_system_resource", "aborted", "error"}


def encodable(text: str) -> str:
    """Text with U+FFFD for each lone surrogate, which UTF-8 can't carry."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def read_completion(body: dict[str, Any]) -> Completion:
    """The completion in a reply's body. Arguments stay the text that the model wrote.

    Raises:
        ModelError: There is no message, or the finish reason says that it failed.
    """
    choices = body.get("choices")
    choice = _object(choices[0]) if isinstance(choices, list) and choices else {}
    reason = str(choice.get("finish_reason"))
    if reason == "model_context_window_exceeded":
        raise ContextOverflowError("The request does not fit the model's window.", status=200)
    if reason in _FILTERED:
        raise ModelError(f"The provider's content filter stopped the reply ({reason}).", status=200)
    if reason in _BROKEN_OFF:
        raise PassingError(f"The model server broke off its reply ({reason}).", status=200)
    message = choice.get("message")
    if not isinstance(message, dict):
        raise PassingError("The model server's reply holds no message.", status=200)
    usage = _object(body.get("usage"))
    return Completion(
        text=text_of(message.get("content")) or text_of(message.get("refusal")),
        calls=_calls(message),
        usage=Usage(_count(usage.get("prompt_tokens")), _count(usage.get("completion_tokens")), 1),
        cut_off=reason in CUT_OFF_REASONS,
        extra=_kept(message),
    )


def text_of(content: Any) -> str:
    """The visible text of a message's content, which may be a list of parts."""
    if content is None or isinstance(content, str):
        return encodable(content or "")
    if not isinstance(content, list):
        return argument_text(content)
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
        for part in content
    )
    return encodable("".join(text for text in texts if isinstance(text, str)))


def argument_text(arguments: Any) -> str:
    """A call's arguments as text, also when they came as an object or not at all."""
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        return "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return encodable(arguments)


def _calls(message: dict[str, Any]) -> tuple[RawCall, ...]:
    listed = message.get("tool_calls") or message.get("function_call") or []
    calls = []
    for entry in listed if isinstance(listed, list) else [listed]:
        call = _object(entry)
        function = _object(call.get("function")) or call
        # A nameless call is kept: dropping it would pass the reply off as a final answer.
        name = function.get("name")
        name = encodable(name) if isinstance(name, str) else ""
        calls.append(RawCall(name, argument_text(function.get("arguments")), _kept(call)))
    return tuple(calls)


def _kept(source: dict[str, Any]) -> dict[str, Any] | None:
    kept = {key: source[key] for key in _KEPT_FIELDS if source.get(key) is not None}
    return {k: encodable(v) if isinstance(v, str) else v for k, v in kept.items()} or None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else 0
