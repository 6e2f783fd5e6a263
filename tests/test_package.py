"""The built package, in a clean environment outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.package
ROOT = Path(__file__).parents[1]


def test_a_wheel_and_a_git_install_each_convert_and_generate(plamo, tmp_path):
    def run(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    def pip(*arguments):
        # It starts in the checkout, where the Makefile's path to the pinned versions leads.
        subprocess.run([tmp_path / "env" / "bin" / "pip", "-q", *arguments], cwd=ROOT, check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    for number, requirement in enumerate((*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")):
        pip("install", "--no-compile", requirement)
        run("jaxllm", "convert", plamo, f"orbax-{number}")
        flags = ["--mesh", "tp=1", "--max-length", "16", "--max-new-tokens", "4", "--ignore-eos", "--json"]
        report = json.loads(run("jaxllm", "generate", f"orbax-{number}", "abc", *flags))
        assert len(report["completions"][0]["token_ids"]) == 4
        assert run("python", "-c", "from jaxllm.kernels.native import build; print(build.available())") == "True\n"
        assert "plamo3-31b" in run("python", "-c", "import jaxllm.families.presets as p; print(p.preset_names())")
        pip("uninstall", "-y", "jaxllm")
    assert number == 1
