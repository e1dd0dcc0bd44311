"""One HTTP exchange with a server."""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2

from toolrail.errors import ModelError, UsageError
from toolrail.models import debug, failures
from toolrail.models.bodies import encode
from toolrail.models.profiles import PROFILES
from toolrail.models.settings import Model, checked_key, profile_of
from toolrail.models.streams import is_stream, read_stream

# Anything shorter is a placeholder such as "none", and hiding it would garble messages.
_SHORTEST_SECRET = 8


class Transport:
    """Posts to one model's endpoint, and keeps the connections of each event loop.

    Attributes:
        account: A digest of the address and the key, the same for all models that share them.

    Raises:
        UsageError: The model has no address, or lacks a key that it needs.
    """

    def __init__(self, model: Model) -> None:
        parts = urlsplit(_address(model))
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._address = f"{parts.scheme}://{parts.netloc}{path}"
        try:
            self._url = httpx2.URL(parts._replace(path=f"{path}/chat/completions").geturl())
        except httpx2.InvalidURL:
            raise UsageError(f"base_url is not a valid address: {self._address}") from None
        self._timeout = model.timeout
        self._profile = profile_of(model)
        self._headers = httpx2.Headers(
            {"Content-Type": "application/json", "User-Agent": "toolrail"}
        )
        if key := _key(model):
            self._headers["Authorization"] = f"Bearer {key}"
        self._headers.update(model.headers or {})
        private = [
            key or "",
            *(value.rpartition(" ")[2] for value in (model.headers or {}).values()),
            *(value for _, value in parse_qsl(parts.query)),
        ]
        self._secrets = [text for text in private if len(text) >= _SHORTEST_SECRET]
        account = [self._address, *sorted(self._secrets), self._headers.get("Authorization")]
        self.account = hashlib.sha256(json.dumps(account).encode()).hexdigest()[:32]
        self._idle: dict[asyncio.AbstractEventLoop, list[httpx2.AsyncClient]] = {}

    async def post(
        self, body: dict[str, Any], on_text: Callable[[str], None] | None = None
    ) -> dict[str, Any]:
        """Send a body once and return the reply's JSON, put together if it was streamed.

        Raises:
            ModelError: There was no reply, or it was an error. A `PassingError` is worth a retry.
        """
        if exchange := debug.new_exchange():
            debug.record(exchange, "request", url=self._address, body=body)
        try:
            with self._client() as client:
                response = await self._send(client, encode(body), stream="stream" in body)
                if not response.is_closed:
                    return await self._read_stream(response, on_text, exchange)
        except ModelError as error:
            if exchange:
                debug.record(exchange, "error", message=str(error))
            raise
        status, text = response.status_code, response.content.decode(errors="replace")
        if exchange:
            shown = _parsed(failures.redact(text, self._secrets))
            debug.record(exchange, "reply", status=status, body=shown)
        reply = _parsed(text)
        if status == 200 and isinstance(reply, dict):
            if "choices" in reply and not reply.get("error"):
                return reply
        elif status == 200 and isinstance(reply, str):
            raise ModelError(
                f"The server at {self._address} did not answer with JSON. Check base_url, which "
                f"usually ends in /v1. It sent: {failures.quote(reply, self._secrets)}",
                status=status,
            )
        failure = failures.from_reply(
            status, reply, address=self._address, secrets=self._secrets, profile=self._profile
        )
        if isinstance(failure, failures.PassingError):
            failure.wait = _retry_after(response.headers.get("Retry-After", "")) or failure.wait
        raise failure

    async def aclose(self) -> None:
        """Close the running loop's connections. A later request opens new ones."""
        for client in self._idle.pop(asyncio.get_running_loop(), ()):
            await client.aclose()

    async def _read_stream(
        self, response: httpx2.Response, on_text: Callable[[str], None] | None, exchange: str | None
    ) -> dict[str, Any]:
        def failure(error: Any) -> ModelError:
            return failures.from_reply(
                200, error, address=self._address, secrets=self._secrets, profile=self._profile
            )

        try:
            reply = await read_stream(
                response, silence=self._timeout, on_text=on_text, failure=failure
            )
        finally:
            await response.aclose()
        if exchange:
            shown = _parsed(failures.redact(json.dumps(reply), self._secrets))
            debug.record(exchange, "reply", status=200, body=shown)
        return reply

    async def _send(
        self, client: httpx2.AsyncClient, content: bytes, *, stream: bool
    ) -> httpx2.Response:
        request = httpx2.Request("POST", self._url, headers=self._headers, content=content)
        try:
            # The client's own timeouts restart with each byte, so a trickle would never end.
            async with asyncio.timeout(self._timeout):
                response = await client.send(request, stream=stream)
                if stream and not is_stream(response):
                    async with contextlib.aclosing(response):
                        await response.aread()
                return response
        except TimeoutError:
            message = (
                f"The model server at {self._address} did not answer within "
                f"{self._timeout:g} s. Raise timeout if the model is slow."
            )
        except (httpx2.HTTPError, OSError) as error:
            cause = failures.quote(str(error), self._secrets).rstrip(".") or type(error).__name__
            message = (
                f"Can't reach the model server at {self._address} ({cause}). "
                "Check that it is running and that base_url is right."
            )
        raise failures.PassingError(message)

    @contextlib.contextmanager
    def _client(self) -> Iterator[httpx2.AsyncClient]:
        """A client for one exchange. A shared one would look over all its connections each time."""
        loop = asyncio.get_running_loop()
        if (idle := self._idle.get(loop)) is None:
            for other in list(self._idle):
                if other.is_closed():
                    self._idle.pop(other, None)
            idle = self._idle[loop] = []
        try:
            client = idle.pop() if idle else httpx2.AsyncClient(timeout=None, verify=_tls())
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            raise ModelError(
                f"Can't set up HTTP ({type(error).__name__}). Check the proxy and "
                "certificate variables, such as HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            ) from None
        try:
            yield client
        finally:
            self._idle.setdefault(loop, []).append(client)


@functools.cache
def _tls() -> ssl.SSLContext:
    # Loading the certificates takes far longer than a request, so all clients share them.
    return httpx2.create_ssl_context()


def _address(model: Model) -> str:
    if address := model.base_url or profile_of(model).base_url:
        return address
    providers = ", ".join(name for name, profile in PROFILES.items() if profile.base_url)
    raise UsageError(
        f"The model {model.name!r} has no address. Give base_url (--base-url), or write it as "
        f'"provider:name" with one of: {providers}.'
    )


def _key(model: Model) -> str | None:
    if model.api_key:
        return model.api_key
    profile = profile_of(model)
    for variable in profile.key_variables:
        if key := checked_key(os.environ.get(variable), variable):
            return key
    in_headers = any(name.lower() == "authorization" for name in model.headers or ())
    usual_address = _address(model).rstrip("/") == profile.base_url
    if profile.hosted and usual_address and not in_headers:
        variable = f"Set {profile.key_variables[0]}, or give" if profile.key_variables else "Give"
        raise UsageError(f"No API key for {model.provider}. {variable} api_key.")
    return None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def _retry_after(header: str) -> float | None:
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return seconds if seconds >= 0 else None
