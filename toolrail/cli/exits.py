"""How a command ends: its exit code, and the one message that an error gets."""

import logging
from enum import IntEnum
from typing import Any

import typer

from toolrail.cli.terminal import Terminal, plain
from toolrail.errors import FlowError, ToolrailError, UsageError

logger = logging.getLogger("toolrail.cli")


class ExitCode(IntEnum):
    """What a script can tell from the process alone."""

    DONE = 0
    ERROR = 1
    USAGE = 2
    WAITING = 3
    STOPPED = 4
    INTERRUPTED = 130

    @classmethod
    def of(cls, status: str) -> "ExitCode":
        """The code for a reply's status."""
        return cls[status.upper()]


def report(error: BaseException, terminal: Terminal) -> ExitCode:
    """Tell the user, or their script, what went wrong."""
    exit_code, code, message = describe(error)
    if terminal.as_json:
        body: dict[str, Any] = {"code": code, "message": message}
        if isinstance(error, FlowError):
            body["problems"] = error.problems
        terminal.json({"error": body})
    elif exit_code is ExitCode.INTERRUPTED:
        terminal.err.print(plain(message, "yellow"))
    else:
        terminal.err.print(plain("Error:", "bold red"), plain(message), soft_wrap=True)
    return exit_code


def describe(error: BaseException) -> tuple[ExitCode, str, str]:
    """An error's exit code, its stable name and its message."""
    if isinstance(error, KeyboardInterrupt):
        return ExitCode.INTERRUPTED, "interrupted", "Interrupted."
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "toolrail"
        return ExitCode.USAGE, UsageError.code, f"{error.format_message()}\nSee: {command} --help"
    if isinstance(error, ToolrailError):
        exit_code = ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.ERROR
        return exit_code, error.code, str(error)
    logger.debug("Unexpected error", exc_info=error)
    message = f"Unexpected {type(error).__name__}: {error}\nAdd --verbose to see where it arose."
    return ExitCode.ERROR, "unexpected", message
