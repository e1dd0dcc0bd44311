"""The tool through which a model gives a flow's typed result."""

from typing import Any

from toolrail.tools import Tool, ToolContext, tool
from toolrail.tools.definition import prepare_call

NAME = "final_result"


def output_tool(kind: Any) -> Tool:
    """A tool that takes a value of the type, and returns it. A model's fields are its arguments."""

    def final_result(value: Any) -> Any:
        """Give the final result. Call it once, by itself, when the work is done."""
        return value

    final_result.__annotations__ = {"value": kind}
    made: Tool = tool(final_result, read_only=True)
    return made


def typed(output: Tool, args: dict[str, Any]) -> Any:
    """The value that validated arguments stand for."""
    call, _ = prepare_call(output, args, ToolContext("", ""))
    return call()
