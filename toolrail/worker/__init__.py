"""Workers run the turns that `agent.submit` and `toolrail serve --queue` put in the queue."""

from toolrail.worker.dispatching import dispatcher as dispatcher
from toolrail.worker.working import Worker

__all__ = ["Worker"]
