"""Models: their settings, the profiles of providers, and the backends that ask them."""

from toolrail.models.connecting import connect
from toolrail.models.exchange import Backend, Completion, RawCall, Request, Usage
from toolrail.models.parser import Parser
from toolrail.models.profiles import Profile
from toolrail.models.settings import Model

__all__ = [
    "Backend",
    "Completion",
    "Model",
    "Parser",
    "Profile",
    "RawCall",
    "Request",
    "Usage",
    "connect",
]
