"""Regression cases, for a test suite of your own."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolrail.errors import UsageError
from toolrail.evals import cases
from toolrail.evals.cases import Case
from toolrail.evals.comparing import Difference
from toolrail.flows.flow import Flow
from toolrail.models import Backend, Model, connect

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel


class CaseError(AssertionError):
    """A case did not go as recorded. The message shows where the calls first differ."""


def load_cases(*paths: str | os.PathLike[str]) -> list[Case]:
    """Read the cases in files and folders. Each has an `id`, which is also its `str`.

    Raises:
        UsageError: A file is wrong, or there is no case.
    """
    return cases.load(map(Path, paths or [cases.FOLDER]))


def run_case(
    case: Case,
    flow: Flow | None = None,
    *,
    model: "str | Model | BaseChatModel | Backend | None" = None,
    context: Any = None,
) -> None:
    """Play a case against a flow, with recorded results in place of its tools.

    Args:
        case: One of `load_cases`.
        flow: The flow to test. A case that defines its own tools needs none.
        model: A live model, in place of the recorded replies.
        context: Fills the gaps in the case's context, such as keys and live objects.

    Raises:
        CaseError: The calls are not those of the case.
        ModelError: The live model gave no reply.
    """
    __tracebackhide__ = True
    given: tuple[object, object] = case, flow
    if not isinstance(given[0], Case) or not isinstance(given[1], Flow | None):
        raise UsageError("run_case takes one of the cases that load_cases gives, and then a Flow.")
    work = first_difference(case, flow, None if model is None else connect(model), context)
    # On a thread of its own, it serves an async test too.
    with ThreadPoolExecutor(1) as pool:
        difference = pool.submit(asyncio.run, work).result()
    if difference:
        raise CaseError(str(difference))


async def first_difference(
    case: Case, flow: Flow | None, backend: Backend | None, context: object, **settings: Any
) -> Difference | None:
    """Play a case, and close the model's connections. `settings` are the agent's."""
    from toolrail.evals.live import LiveReplay
    from toolrail.evals.replaying import Replay

    if flow is None:
        if case.tools is None:
            raise UsageError(f"{case.where()}: the case defines no tools, so it needs a flow.")
        flow = Flow("case", instructions=case.instructions, tools=case.tools)
    if backend is None:
        return await Replay(case, flow, context).run(**settings)
    try:
        return await LiveReplay(case, flow, backend, context).run(**settings)
    finally:
        await backend.aclose()
