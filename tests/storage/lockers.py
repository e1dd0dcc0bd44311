"""A flow whose threads store a summary, bound values, and a sub-flow that waits for a result."""

from toolrail import Before, Flow, Wait


def rent() -> dict:
    """Rent a locker."""
    return {"locker": 418}


def vacate(locker: int) -> None:
    """Give a locker back."""


def call_locksmith() -> Wait:
    """Have a lock repaired."""
    return Wait()


REPAIRS = Flow("repairs", instructions="Repair locks.", tools=[call_locksmith])
FLOW = Flow(
    "lockers",
    tools=[rent, vacate, REPAIRS.as_tool()],
    edges=[Before(rent, vacate, bind={"locker": "locker"}, consume=True)],
)
