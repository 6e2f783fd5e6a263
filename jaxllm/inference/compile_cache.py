"""JAX's persistent compile cache, which spares later runs the compiler."""

import os
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import jax
from etils.epath import Path
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.devices import hosts
from jaxllm.files import cache_folder


def enable_compile_cache() -> None:
    """Points the cache at the user's cache folder, unless they have placed it or switched it off."""
    if hosts.count() > 1 and jax.default_backend() == "cpu":
        # CPU hosts deadlock in their collectives when one has read a program from the cache and another compiled it.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    _replace_damaged_entries()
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
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@cache
def _replace_damaged_entries() -> None:
    """A full disk or a kill leaves half an entry. JAX warns of it on every run, and never writes over it."""
    with suppress(ImportError, AttributeError):  # no public hook is told which entry failed
        from jax._src import compilation_cache as private

        read = private.get_executable_and_time

        def read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
            try:
                return read(cache_key, *arguments, **options)
            except Exception:
                Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
                return None, None  # a miss, after which JAX compiles and stores the program

        private.get_executable_and_time = read_or_discard
