"""Running Pallas kernels on a simulated TPU, which checks more than plain interpret mode does."""

import io
from contextlib import contextmanager, redirect_stdout

import jax
from jax.experimental.pallas import tpu as pltpu


@contextmanager
def on_simulated_tpu(cores=2):
    """A read out of bounds raises, memory that was never written holds NaN, and its cores must not race."""
    cores_used = set()

    def record(token, grid_point, core):
        cores_used.add(int(core))
        return token

    checks = pltpu.InterpretParams(
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
        num_cores_or_threads=cores,
        grid_point_recorder=record,
    )
    try:
        # Printing is the interpreter's only public report of a race.
        with pltpu.force_tpu_interpret_mode(checks), redirect_stdout(io.StringIO()) as report:
            yield
            jax.effects_barrier()
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert cores_used == set(range(cores)), f"The kernels ran on cores {cores_used}."
    assert "RACE DETECTED" not in report.getvalue(), report.getvalue()[:1000]
