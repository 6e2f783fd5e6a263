from types import SimpleNamespace

import pytest

from jaxllm import progress


@pytest.mark.parametrize(
    ("seconds_a_step", "percentages"), [(0.01, [100]), (0.25, [40, 80, 100]), (60, list(range(10, 101, 10)))]
)
def test_off_a_terminal_only_slow_work_prints_its_tenths(monkeypatch, capsys, seconds_a_step, percentages):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress.progress_bar("Working", 100, "steps") as advance:
        for _ in range(100):
            now += seconds_a_step
            advance(1)
    assert capsys.readouterr().err.splitlines() == [f"Working: {share}% of 100 steps" for share in percentages]
