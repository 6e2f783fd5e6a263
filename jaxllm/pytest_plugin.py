"""Makes `pytest --checkpoint PATH` work in a checkout, and does nothing anywhere else.

pytest takes a PATH outside the checkout for a folder of tests, and so never finds the conftest that defines
the option. Only an installed plugin loads early enough to start it again with `--checkpoint=PATH`.
"""

from pathlib import Path


def pytest_load_initial_conftests(args: list[str]) -> None:
    if "--checkpoint" in args[:-1] and Path("jaxllm", "pytest_plugin.py").is_file():
        import pytest

        at = args.index("--checkpoint")
        raise SystemExit(pytest.main([*args[:at], f"--checkpoint={args[at + 1]}", *args[at + 2 :]]))
