import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch):
    """A period of one layer stands in for the page's eight, which take far longer to compile."""
    page = (Path(__file__).parents[1] / "docs" / "research.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace('"plamo3-tiny")', '"plamo3-tiny", overrides={"sliding_window_pattern": 1}, mesh="tp=1")')
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert "value_head.kernel" in names["state"].params
    assert names["metrics"]["finite"]
    assert (tmp_path / "my-model" / "config.json").exists()
