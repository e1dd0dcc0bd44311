"""The compact node: prepares the model's request."""

from toolrail.nodes import prompt
from toolrail.nodes.run import Run


async def compact(run: Run) -> None:
    """Build the request from the log."""
    if run.offer:
        run.request = prompt.request(run, run.offer)
    run.route = "model"
