import gc
import io
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from importlib.metadata import version
from unittest import mock

import pytest

from jaxllm.files import cache_folder
from tests.support import checkpoints

KEPT_SECONDS = 14 * 24 * 3600


def pytest_addoption(parser):
    parser.addoption("--checkpoint", help="Run only the parity tests, on this folder or hub id.")
    parser.addoption("--one-case", action="store_true", help="Run only the last case of each parametrized test.")


def pytest_configure(config):
    if not config.getoption("--checkpoint") and config.getoption("markexpr") != "accelerator":
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["JAX_NUM_CPU_DEVICES"] = "8"
        # Tiny models spend their time in LLVM. XLA's own passes, which decide what is copied, still run.
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        if version("jaxlib").startswith("0.10."):  # later ones lack the older emitters, which compile sooner
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # only profiles read a program's source lines
        gc.set_threshold(50_000, 50, 100)  # tracing makes millions of short-lived objects
    if not hasattr(config, "workerinput"):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(kept_programs())
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        folder = os.environ["JAXLLM_TOKEN_CACHE"] = tempfile.mkdtemp(prefix="jaxllm-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def kept_programs():
    """Compiling is half of the tests' time. A program's key covers its code, the flags and JAX's version."""
    folder = cache_folder("test-programs")
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):  # another run may have removed it
            if entry.stat().st_mtime < time.time() - KEPT_SECONDS:
                entry.unlink()
    return folder


@pytest.hookimpl(trylast=True)  # after the markers have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("--checkpoint"):
        items[:] = [item for item in items if item.path.name == "test_checkpoint.py"]
    if config.getoption("--one-case"):
        items[:] = {item.function: item for item in items}.values()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """An engine compiles every shape behind its first request. Most tests run few, and compile only those."""
    from jaxllm.engine.dispatch import Dispatcher

    lazy = mock.patch.multiple(Dispatcher, _programs_for=lambda *_: [], _programs_of=lambda *_: [])
    is_eager = item.get_closest_marker("warm_up") or item.get_closest_marker("accelerator")
    with nullcontext() if is_eager else lazy:
        result = yield
    for thread in threading.enumerate() if is_eager else ():
        if thread.name == "jaxllm-compile":  # which the next test's patches must not reach
            thread.join()
    return result


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """JAX's caches outlive a module. Each full collection would walk them for seconds, as would the exit."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def plamo(tmp_path_factory):
    """A small PLaMo 3 folder with a tokenizer. Tests that change it take `folder`."""
    return checkpoints.write_plamo(tmp_path_factory.mktemp("plamo"), tokenizer=True)


@pytest.fixture
def folder(plamo, tmp_path):
    return shutil.copytree(plamo, tmp_path / "source")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code, stdout and stderr."""
    from jaxllm import cli

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["jaxllm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run
