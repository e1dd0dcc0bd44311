"""Tries several models on the same cases."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from toolrail.errors import ModelError
from toolrail.evals.cases import Case
from toolrail.evals.journal import Journal
from toolrail.evals.trials import Examiner, Trial, converse
from toolrail.models.exchange import Backend, Completion, Request

_PATIENCE = 3
"""Requests in a row with no reply, after which a model is asked no more."""


@dataclass(kw_only=True)
class Evaluation:
    """The trials of some models.

    Attributes:
        models: By the names that the report gives them.
        concurrency: How many requests a model has in hand at once. Models take turns.
        on_trial: Told of each trial as it ends.
    """

    models: Mapping[str, Backend]
    cases: Sequence[Case]
    repeats: int
    concurrency: int
    journal: Journal
    on_trial: Callable[[Trial], None]

    async def run(self) -> list[Trial]:
        """Run every trial. A reply that the journal has is not asked for again."""
        trials: list[Trial] = []
        for name, backend in self.models.items():
            mine = [
                Trial(model=name, case=case, repeat=repeat)
                for repeat in range(1, self.repeats + 1)
                for case in self.cases
            ]
            waiting, errors = iter(mine), list[ModelError]()
            workers = [
                asyncio.create_task(self._work(backend, waiting, errors))
                for _ in range(self.concurrency)
            ]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
                await backend.aclose()
            trials += mine
        return trials

    async def _work(
        self, backend: Backend, waiting: Iterator[Trial], errors: list[ModelError]
    ) -> None:
        for trial in waiting:
            try:
                await self._try(backend, trial, errors)
            except ModelError as error:
                trial.error = str(error)
            self.on_trial(trial)

    async def _try(self, backend: Backend, trial: Trial, errors: list[ModelError]) -> None:
        numbers = itertools.count(1)

        async def ask(request: Request) -> tuple[Completion, float]:
            key = f"{trial.model}/{trial.case.id}/{trial.repeat}/{next(numbers)}"
            if key in self.journal.replies:
                return self.journal.replies[key]
            if len(errors) >= _PATIENCE:
                raise ModelError(str(errors[-1]))
            started = time.perf_counter()
            try:
                reply = await backend.complete(request)
            except ModelError as error:
                # These say nothing of the next case: its own request was refused or filtered.
                if error.status not in (200, 400, 413, 422):
                    errors.append(error)
                raise
            errors.clear()
            seconds = time.perf_counter() - started
            self.journal.add(key, reply, seconds)
            return reply, seconds

        await converse(Examiner(trial, ask))
