"""An entry of `tools=` that stands for several tools, which are known only once it connects."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from toolrail.tools.definition import Tool


class ToolSource(ABC):
    """Lists tools on demand. A flow that has one checks its edges when it first needs them."""

    @abstractmethod
    def tools(self) -> Sequence[Tool]:
        """Its tools. This may connect, and so block."""

    @abstractmethod
    def retain(self) -> None:
        """An agent has begun to use it."""

    @abstractmethod
    def release(self) -> None:
        """An agent is closed. After the last one, let go of connections and processes."""
