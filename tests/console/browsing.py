"""A real server on loopback, a model that types, and Chromium."""

import asyncio
import contextlib
import dataclasses
import re
import shutil
import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from toolrail import Usage
from toolrail.testing import ScriptedModel

QUIET = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]


class Typist:
    """Plays a script, a word at a time. At each `¦` it stops until `go_on` is called."""

    max_tokens = None

    def __init__(self):
        self.script = ScriptedModel()
        self._permits = threading.Semaphore(0)

    def will(self, *steps):
        self.script = ScriptedModel(*steps)

    def go_on(self):
        self._permits.release()

    async def complete(self, request, on_text=None):
        reply = await self.script.complete(request)
        for piece in re.findall(r"¦|[^¦ ]+ ?| ", reply.text) if on_text else ():
            if piece != "¦":
                on_text(piece)
            while piece == "¦" and not self._permits.acquire(blocking=False):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        usage = Usage(len(str([request.messages, request.tools])) // 4, 20, 1)
        return dataclasses.replace(reply, text=reply.text.replace("¦", ""), usage=usage)

    async def aclose(self):
        pass


class Site:
    """Serves an ASGI app from a thread, on a free port."""

    def __init__(self, app):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))

    def drop_connections(self):
        for connection in list(self._server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.close)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=QUIET) as browser,
    ):
        yield browser
