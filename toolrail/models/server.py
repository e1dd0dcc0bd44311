"""The backend for OpenAI-compatible servers."""

import logging
import re
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager
from langchain_core.runnables.config import var_child_runnable_config

from toolrail.errors import ModelError
from toolrail.models.bodies import finished_body, request_body
from toolrail.models.exchange import Completion, OnText, Request
from toolrail.models.forcing import Forcing
from toolrail.models.markup.recovery import recover
from toolrail.models.markup.scanning import Scanner
from toolrail.models.pacing import Pacing
from toolrail.models.profiles import Way
from toolrail.models.replies import read_completion
from toolrail.models.retrying import with_retries
from toolrail.models.settings import Model, profile_of
from toolrail.models.transport import Transport
from toolrail.models.ways import call_from_json, forced_body

_log = logging.getLogger("toolrail.models")
_NO_TEMPERATURE = re.compile(r"Unsupported (value|parameter): 'temperature'")


class ServerBackend:
    """Asks a `Model` over HTTP: forcing, around retries, around one exchange."""

    logs_wire = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self._profile = profile_of(model)
        self._transport = Transport(model)
        self._pacing = Pacing(model, self._transport.account)
        self._forcing = Forcing(self._profile.forcing, self._profile.patience)
        self._scanner = Scanner(model.parsers)
        self._takes_temperature = True

    @property
    def max_tokens(self) -> int | None:
        return self._model.max_tokens

    async def complete(self, request: Request, on_text: OnText | None = None) -> Completion:
        body = request_body(self._model, self._profile, request)
        if not (request.force and request.tools):
            return recover(await self._ask(body), request, self._scanner)

        async def ask_by(way: Way) -> Completion:
            completion = await self._ask(forced_body(body, way))
            if way == "schema":
                completion = call_from_json(completion, request.tools)
            return recover(completion, request, self._scanner)

        return await self._forcing.ask(request, ask_by)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _ask(self, body: dict[str, Any]) -> Completion:
        body = finished_body(body, self._profile)
        if not _someone_listens():
            return await self._send(body)
        from toolrail.models.observed import ask_observed

        return await ask_observed(body, self._send)

    async def _send(self, body: dict[str, Any]) -> Completion:
        if not self._takes_temperature:
            body = {key: value for key, value in body.items() if key != "temperature"}

        async def once() -> Completion:
            return read_completion(await self._transport.post(body))

        try:
            return await with_retries(
                lambda: self._pacing.send(body, once),
                retries=self._model.retries,
                backoff=self._model.backoff,
            )
        except ModelError as error:
            # Reasoning models refuse the default temperature, and their names don't tell.
            if "temperature" not in body or not _NO_TEMPERATURE.search(str(error)):
                raise
        _log.info("%s takes no temperature; leaving it out.", self._model.name)
        self._takes_temperature = False
        return await self._send(body)


def _someone_listens() -> bool:
    """Whether a LangChain callback handler or tracer would hear of a model call made now."""
    config = var_child_runnable_config.get() or {}
    return bool(AsyncCallbackManager.configure(config.get("callbacks")).handlers)
