"""Serves flows over HTTP: a REST API, event streams, chat protocols and the console."""

from toolrail.errors import needs_extra

with needs_extra("server", "Serving a flow"):
    from toolrail.server.app import Server
    from toolrail.server.callers import Caller

__all__ = ["Caller", "Server"]
