"""JAX's persistent compile cache, which spares later runs the compiler."""

import math
import os
import warnings

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.devices import hosts
from jaxllm.files import cache_folder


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
