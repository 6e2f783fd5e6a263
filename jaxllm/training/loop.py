"""The run itself: steps, validation, checkpoints, signals and resuming."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
import numpy as np
from etils.epath import Path

from checkpoints_convert.contents import MANIFEST_FILE
from checkpoints_convert.locks import exclusive
from jaxllm.checkpoints.manifest import read_manifest, saved_steps
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.devices import hosts
from jaxllm.devices.costs import train_flops
from jaxllm.devices.mesh_rules import spell_sizes
from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.progress import progress_bar
from jaxllm.training.data.batches import training_batches, validation_batches
from jaxllm.training.job import Job
from jaxllm.training.metrics import MetricsLog, peak_flop_rate
from jaxllm.training.state import TrainState
from jaxllm.training.step import Step
from jaxllm.training.store import check_renames, checkpoints, differing_keys, restore, run_folder
from jaxllm.training.text_files import add_stops


def train(job: Job, note: Callable[[str], None]) -> dict[str, Any]:
    """Runs or resumes the job. It gives the last step's figures, with the `signal` that stopped it early, if any."""
    recipe, identity, done = job.recipe, job.identity, 0
    with ExitStack() as stack:
        with hosts.together(), as_refusals(f"write {recipe.output}"):
            if not recipe.output:
                raise JaxLLMError("output is missing. Give the run a folder, with --output.")
            optional_import("tensorboardX", "train")
            batches = training_batches(job.data.rows, recipe.batch_size, job.length, recipe.seed)
            folder, (mesh, dtype) = run_folder(recipe.output), job.placement()
            if hosts.is_first():
                stack.enter_context(exclusive(folder))
                done = _steps_done(folder, identity)
                check_renames(folder)
                if done:  # the first release gave its runs none
                    add_stops(folder, job.origin.description.portable_config, job.data.stops)
        done = hosts.gather(done)[0]  # had the others looked, NFS would remember that a new run's folder was absent
        hosts.check_alike(
            "the recipe or the data", (identity["data"], recipe.model_dump(exclude={"data", "token_cache"}))
        )
        figures: dict[str, Any] = {"output": str(folder), "step": done}
        if done >= job.steps:
            note(f"{folder} is already at step {done}. Raise --steps to go on.")
            return figures
        state, step = job.start(mesh, dtype)
        if done:
            state = restore(state, folder, step=done)
        note(f"Steps {done + 1} to {job.steps}, in {dtype} on mesh {spell_sizes(mesh.shape)}.")
        flops = train_flops(state.origin.description.spec, job.length) * (2 / 3 if job.lora else 1)
        peak, schedule = peak_flop_rate(mesh, dtype), jax.jit(job.schedule())

        signals = stack.enter_context(_caught(signal.SIGTERM, signal.SIGINT))
        saver = stack.enter_context(checkpoints(state, folder, recipe.keep, identity))
        log = stack.enter_context(closing(MetricsLog(folder, done + 1, note))) if hosts.is_first() else None
        advance = stack.enter_context(progress_bar("Training", job.steps, "steps", shown=bool(log), done=done))
        for number in range(done + 1, job.steps + 1):
            start, batch = time.perf_counter(), batches[number - 1]
            state, metrics = step(state, batch)
            latest = {name: value.item() for name, value in jax.device_get(metrics).items()}
            finite = latest.pop("finite")
            rate = int(np.count_nonzero(batch["segment_ids"])) / (time.perf_counter() - start)
            latest |= {
                "learning_rate": float(schedule(number - 1)),
                "tokens_per_second": rate,
                "mfu": rate * flops / peak,
            }
            saver.check()
            stopped = max(hosts.gather(max(signals, default=0)))  # a signal may reach one host alone
            last = number == job.steps
            saving = last or stopped or number % recipe.save_every == 0
            if job.data.validation_rows and not stopped and (last or number % recipe.eval_every == 0):
                latest["validation_loss"] = _validation_loss(job, state, step)
            elif finite and saving and not stopped:  # finite weights may still be too large to run
                finite = math.isfinite(step.evaluate(state, batch)["loss"])
            if not (finite and all(map(math.isfinite, latest.values()))):
                kept = f"Step {done} is kept, and can be the model of a new run" if done else "No step was saved"
                raise JaxLLMError(
                    f"Step {number} gave a loss or weights that are not finite. {kept}. "
                    "Try a lower learning_rate, with another output."
                )
            if log:
                log.write(number, latest)
            advance(1, f"loss {latest['loss']:.3f}")
            if saving:
                saver.save(state)
                done = number
                if log:
                    log.flush()
            if stopped and not last:
                return figures | latest | {"step": number, "signal": stopped}
    return figures | latest | {"step": number}


def _steps_done(folder: Path, identity: dict[str, Any]) -> int:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return 0
    if not (folder / MANIFEST_FILE).is_file() or not (earlier := read_manifest(folder).recipe):
        raise JaxLLMError(f"{folder} already exists, and is not a run of `jaxllm train`. Choose another output.")
    if differing := differing_keys(earlier, identity):
        raise JaxLLMError(
            f"{folder} holds another run, which differs in {', '.join(differing)}. Choose another output."
        )
    return max(saved_steps(folder), default=0)


def _validation_loss(job: Job, state: TrainState, step: Step) -> float:
    batches = validation_batches(job.data.validation_rows, job.recipe.batch_size, job.length)
    results = jax.device_get([step.evaluate(state, batch) for batch in batches])
    return math.fsum(each["loss"] * each["targets"] for each in results) / sum(int(each["targets"]) for each in results)


@contextmanager
def _caught(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Yields the signals that have come. After the first, a second Ctrl-C acts as usual."""
    received: list[int] = []

    def remember(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
