"""What requests take their shares of: counted things, such as bytes, and threads. For the event loop's thread only."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from jaxllm.helper_process import cancelled_when
from jaxllm.server.protocol import ApiError

WORK_SECONDS = 120  # for one request in a thread
Result = TypeVar("Result")


class Budget:
    """Beyond `limit`, a request gets a 429, unless it is the only one that holds any."""

    def __init__(self, limit: int, message: str) -> None:
        self.limit, self._message = limit, message
        self.used = 0

    def refusal(self) -> ApiError:
        return ApiError(429, f"{self._message} Try again.", code="rate_limit_exceeded")


class Share:
    """One request's part of each of these budgets, which goes back when the context ends."""

    def __init__(self, *budgets: Budget) -> None:
        self._budgets = budgets
        self.amount = 0

    def resize(self, amount: int) -> None:
        for budget in self._budgets:
            others = budget.used - self.amount
            if amount > self.amount and others and others + amount > budget.limit:
                raise budget.refusal()
        for budget in self._budgets:
            budget.used += amount - self.amount
        self.amount = amount

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


class Pool:
    """Threads for one kind of work, so that a slow kind delays no other."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self._free = asyncio.Semaphore(threads)  # the executor's own queue would keep the bodies of clients that left

    async def run(self, work: Callable[[], Result]) -> Result:
        """If this is cancelled, `work` is told, and is waited for: its memory is in use until it ends."""
        async with self._free:
            stop = threading.Event()
            outcome = asyncio.wrap_future(self._executor.submit(cancelled_when(stop.is_set)(work)))
            try:
                async with asyncio.timeout(WORK_SECONDS):
                    return await asyncio.shield(outcome)
            except TimeoutError:
                raise ApiError(400, f"The request takes over {WORK_SECONDS} s to prepare. Send less.") from None
            finally:
                stop.set()
                await asyncio.gather(outcome, return_exceptions=True)
                del outcome  # its error refers to this frame, and such a cycle would keep the body in memory
