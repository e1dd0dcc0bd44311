"""The one layer that tries a request again."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from toolrail.errors import ModelError
from toolrail.models.exchange import Completion
from toolrail.models.failures import PassingError
from toolrail.telemetry.logs import get_logger

_log = get_logger("toolrail.models")
_LONGEST_BACKOFF = 30
_LONGEST_RETRY_AFTER = 120


async def with_retries(
    send: Callable[[], Awaitable[Completion]], *, retries: int, backoff: float
) -> Completion:
    """Call `send` until it gives a reply, meets a lasting error or runs out of retries."""
    tries = 0
    while True:
        tries += 1
        try:
            return await send()
        except PassingError as error:
            asked = error.wait or 0
            if asked > _LONGEST_RETRY_AFTER:
                note = f" (It asks for a wait of {asked:.0f} s.)"
                raise ModelError(f"{error}{note}", status=error.status) from None
            if tries > retries:
                note = f" (Tried {tries} times.)" if retries else ""
                raise ModelError(f"{error}{note}", status=error.status) from None
            # Jitter comes on top of Retry-After, or all who were told to wait return together.
            wait = min(backoff * 2 ** (tries - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
            wait += asked
            _log.info(
                "Trying again in %.1f s: %s",
                wait,
                error,
                extra={"status": error.status, "wait": wait, "tries": tries},
            )
        await asyncio.sleep(wait)
