"""The `toolrail` command.

Modules here import the engine inside the functions that need it, so that help comes up at once.
"""

from toolrail.cli.app import main

__all__ = ["main"]
