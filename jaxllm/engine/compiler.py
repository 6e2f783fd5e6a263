"""Compiling the engine's programs behind its steps, and JAX's persistent cache, which spares later runs the work."""

import atexit
import math
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import NamedTuple
from weakref import WeakSet

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled, Lowered

from jaxllm.devices import hosts
from jaxllm.files import cache_folder
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.fallback import compile_with_fallback

Lower = Callable[[], Lowered]


class Compiler:
    """Compiled programs hold no weights, so engines of the same structure and shapes share one of these."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Future[Compiled]] = {}
        self._lock = threading.Lock()

    def submit(self, backend: Backend, programs: Mapping[Hashable, Lower]) -> list[Future[Compiled]]:
        """Returns at once, and compiles those that are new or have failed, in order.

        Several hosts must all call it. They wait here, since they agree on each program's outcome.
        """
        with self._lock:
            kept = self._programs = {key: future for key, future in self._programs.items() if not has_failed(future)}
            new = {key: lower for key, lower in programs.items() if key not in kept}
            if hosts.count() > 1:
                for key, executable in compile_with_fallback(backend, new).items():
                    kept[key] = Future()
                    kept[key].set_result(executable.compiled)
            else:
                precision = jax.config.values["jax_default_matmul_precision"]
                kept |= {key: _QUEUE.add(_Job(backend, lower, precision)) for key, lower in new.items()}
            return [kept[key] for key in programs]


def has_failed(program: Future[Compiled]) -> bool:
    return program.done() and program.exception() is not None


def wait_for(program: Future[Compiled]) -> Compiled:
    """If it has not begun, it is the next to."""
    _QUEUE.advance(program)
    return program.result()


class _Job(NamedTuple):
    backend: Backend
    lower: Lower
    precision: str | None  # of a user's own matmuls, which JAX sets for each thread


class _Queue:
    """Lowering is Python, so threads take turns at it. XLA's part runs side by side."""

    def __init__(self) -> None:
        self._waiting = OrderedDict[Future[Compiled], _Job]()
        self._threads = WeakSet[threading.Thread]()
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._is_closed = False
        atexit.register(self._close)

    def add(self, job: _Job) -> Future[Compiled]:
        future = Future[Compiled]()
        thread = threading.Thread(target=self._compile_next, name="jaxllm-compile", daemon=True)
        with self._lock:
            self._waiting[future] = job
            if not self._is_closed:
                self._threads.add(thread)
                thread.start()
                return future
        self._compile_next()  # for a user's own handler at exit
        return future

    def advance(self, future: Future[Compiled]) -> None:
        with self._lock:
            if future in self._waiting:
                self._waiting.move_to_end(future, last=False)

    def _compile_next(self) -> None:
        with ExitStack() as turn:
            turn.enter_context(self._turn)
            with self._lock:
                if not self._waiting:
                    return
                future, job = self._waiting.popitem(last=False)

            def lower() -> Lowered:
                with turn, jax.default_matmul_precision(job.precision):
                    return job.lower()

            try:
                future.set_result(compile_with_fallback(job.backend, {None: lower})[None].compiled)
            except BaseException as error:
                future.set_exception(error)

    def _close(self) -> None:
        """A thread that is inside XLA when Python ends would crash the process."""
        with self._lock:
            self._is_closed = True
            while self._waiting:
                self._waiting.popitem()[0].set_exception(RuntimeError("Python is exiting."))
            threads = list(self._threads)
        for thread in threads:
            thread.join()


_QUEUE = _Queue()


def enable_compile_cache() -> None:
    """Points the cache at the user's cache folder, unless they have placed it or switched it off."""
    if hosts.count() > 1 and jax.default_backend() == "cpu":
        # CPU hosts deadlock in their collectives when one has read a program from the cache and another compiled it.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    if hosts.count() > 1:
        # Only process 0 writes. Unless all see its folder, it later skips compiling while the others wait for its
        # share of the autotuning.
        return
    try:
        folder = cache_folder("xla")
    except (OSError, RuntimeError) as error:
        warnings.warn(f"Compiled programs will not be kept: {error}. Set JAX_COMPILATION_CACHE_DIR.", stacklevel=2)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache
    if not os.access(folder, os.W_OK):  # its entries can still be read, but JAX would warn of each that it cannot add
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    elif "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
