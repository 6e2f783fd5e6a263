"""Proving a checkpoint right on this hardware, a rung and a block at a time.

Every block starts from the reference's own input to it. So an error stays in the block that made it.
"""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh

import jaxllm
from jaxllm.analysis import peer, rungs
from jaxllm.analysis.layerwise import Hidden, Inputs, Layerwise, Pass, run_block
from jaxllm.analysis.reference import History, open_reference
from jaxllm.analysis.rungs import EIGHT_BIT_LIMIT, NARROW_LIMIT, RUNGS, Rung, block_error, largest_error, narrow_error
from jaxllm.analysis.verify_vision import TowerCheck
from jaxllm.analysis.witnesses import Expected, Witness
from jaxllm.checkpoints.source import Source
from jaxllm.devices import costs, hosts
from jaxllm.devices.hardware import GIB
from jaxllm.devices.memory import device_capacity
from jaxllm.devices.mesh_rules import batch_groups
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.devices.sharding import sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.choose import portable_backend, preferred_backend

TOKENS, PREFILLED, SHORT_ROW = 24, 16, 9
_TEXT = "これからの人工知能技術は、計算資源の制約の中で進む。 Measure twice, and cut once: def f(x): return 2 * x + 1. "
_MOST_HOST_BYTES = 6e9  # of a whole model on the CPU
_PAST_THE_EDGE = 8


@dataclass(frozen=True)
class Options:
    mesh: str | None = None
    unstacked: bool | None = None
    against_transformers: bool = False
    expected: Expected | None = None

    def check(self, source: Source) -> None:
        if self.against_transformers and hosts.count() > 1:
            raise JaxLLMError("--against transformers runs on one host. Give --num-processes 1.")
        needed = 8 * costs.parameter_count(source.description.spec)  # in float32, with a copy while it loads
        if self.against_transformers and needed > (total := psutil.virtual_memory().total):
            raise JaxLLMError(
                f"transformers needs about {needed / GIB:.0f} GiB for this model, and the host has {total / GIB:.0f}. "
                "Save its logits on a larger one, and give them as --expected."
            )


class Ladder:
    def __init__(self, source: Source, witness: Witness, options: Options) -> None:
        self.rungs = {name: Rung(name) for name in RUNGS}
        self._source, self._witness, self._options, self._spec = source, witness, options, source.description.spec
        self._mesh: Mesh = candidate_meshes(self._spec, options.mesh, costs.Workload(1, TOKENS))[0]
        self._ids, self._ours = _probe(source), Layerwise(source)
        self._reference = open_reference(witness.folder, witness.window, witness.read)
        self._portable, self._preferred = portable_backend(self._mesh), preferred_backend(self._mesh)
        self._has_8_bit_matmuls = not self._ours.storage.matmuls.isdisjoint(self._preferred.matmuls)
        for name, skip, why in (
            ("window", not self._edge_layer_exists(), "no local layer's window is shorter than the context"),
            ("mesh", self._mesh.size == 1, "there is one device"),
            ("kernels", self._preferred == self._portable, "this mesh uses only the portable ones"),
            ("vision", not source.description.tower, source.description.why_blind),
            ("transformers", not options.against_transformers, "give --against transformers"),
            ("expected", not options.expected, "give --expected FILE"),
        ):
            self.rungs[name].skipped = why if skip else None

    def climb(self, advance: Callable[[int], object]) -> None:
        """`advance` is told of each layer. The first rung ends the climb if it fails, since the rest would too."""
        first, expected = self.rungs["float32"], self._options.expected
        with self._reading("the embedding", self._ours.end_tensor_names(before_layers=True)):
            x = self._reference.embed(self._ids)
            history = History(self._ids, [x])
            own = [self._ours.embed(ids) for ids in (self._ids, *([expected.ids] if expected else []))]
            first.record("the embedding", block_error(own[0].x, x, 0 * x))
        for layer in range(len(self._spec.layers)):
            if first.failed:
                return
            with self._reading(f"block {layer}", self._ours.tensor_names(layer)):
                history = history.then(self._reference.block(layer, history))
                own = self._check_block(layer, history, own)
                if expected and expected.block_outputs is not None:
                    self.rungs["expected"].record(
                        f"block {layer}", largest_error(own[1].x, expected.block_outputs[layer])
                    )
            advance(1)
        if not first.failed:
            with self._reading("the head", self._ours.end_tensor_names(before_layers=False)):
                x = history.streams[-1]
                logits = self._reference.head(x)
                first.record("the head", largest_error(self._ours.head(x), logits))
        if first.failed:
            return
        self._check_whole(history.streams[1:], logits)
        tower = self._check_tower()
        if expected:
            self.rungs["expected"].record("the logits", largest_error(self._ours.head(own[1].x), expected.logits))
        if self._options.against_transformers:
            self._check_against_transformers(self._ours.head(own[0].x), tower)

    def _check_block(self, layer: int, history: History, own: list[Pass]) -> list[Pass]:
        """Gives `own`, the decoder's unaided passes, one block on. `history` ends with the block's output."""
        inputs, wanted = self._inputs(layer, history), history.streams[-1]
        x = inputs.x
        where, values, steps = f"block {layer}", self._ours.values(layer), (PREFILLED, 1)
        block = self._ours.block(layer, values)
        for name, widths in (("float32", ()), ("cache", steps), ("chunks", (5,))):
            self.rungs[name].record(where, block_error(run_block(block, inputs, widths), wanted, x))
            if self.rungs["float32"].failed:
                return own
        padded = _repeated(inputs, 2)
        for array in jax.tree.leaves(padded):
            array[0, SHORT_ROW:] = 1e3
        short, long = run_block(block, padded, steps, (SHORT_ROW, x.shape[1]))
        self.rungs["batch"].record(where, block_error(short[:SHORT_ROW], wanted[0, :SHORT_ROW], x[0, :SHORT_ROW]))
        self.rungs["batch"].record(where, block_error(long, wanted[0], x[0]))
        own, edge = [self._ours.advanced(each, layer, block) for each in own], None
        if layer in self._edge_layers() and not self.rungs["window"].skipped:
            edge = self._past_the_edge(layer, x)
            self.rungs["window"].record(where, self._edge_error(block, *edge))
        del block
        rows, eight_bit = batch_groups(self._mesh.shape), self._ours.storage.matmuls
        for name, backend, dtype in (
            ("mesh", self._portable, jnp.float32),
            ("bfloat16", self._portable, jnp.bfloat16),
            ("kernels", self._preferred, jnp.float32),
            ("kernels", self._preferred.without(eight_bit), jnp.bfloat16),
            *[("kernels", self._preferred, jnp.bfloat16)] * self._has_8_bit_matmuls,
        ):
            if self.rungs[name].skipped or self.rungs[name].failed:
                continue
            with self.rungs[name].failing_on_error(where):
                block = self._ours.block(layer, values, backend, dtype)
                actual = run_block(block, _repeated(inputs, rows), steps)
                if dtype == jnp.bfloat16:
                    is_8_bit = not eight_bit.isdisjoint(backend.matmuls)
                    how, limit = ("8 bits", EIGHT_BIT_LIMIT) if is_8_bit else ("BF16", NARROW_LIMIT)
                    self.rungs[name].record(f"{where} in {how}", narrow_error(actual, wanted, x), limit)
                else:
                    self.rungs[name].record(where, block_error(actual, wanted, x))
                    if edge:
                        self.rungs[name].record(f"{where}, past its window", self._edge_error(block, *edge))
                del block
        return own

    def _edge_layer_exists(self) -> bool:
        return self._spec.window is not None and self._spec.window < self._spec.context_length

    def _edge_layers(self) -> list[int]:
        """The first local layer, and the first local one that shares a KV cache."""
        local = [layer for layer, block in enumerate(self._spec.layers) if block.attention.window]
        return local[:1] + [layer for layer in local if self._spec.layers[layer].attention.shared_with is not None][:1]

    def _inputs(self, layer: int, history: History) -> Inputs:
        return self._ours.inputs(layer, Pass(history.ids, dict(enumerate(history.streams))))

    def _past_the_edge(self, layer: int, x: Hidden) -> tuple[Inputs, Hidden]:
        """An input longer than either side thinks that the window is, and the reference's output."""
        length = max(self._spec.window or 0, self._reference.window or 0) + 2 * _PAST_THE_EDGE
        long = np.random.default_rng(0).normal(size=(1, length, self._spec.dim)) * x.std()
        history = History(np.resize(self._ids, (1, length)), [long] * (layer + 1))
        return self._inputs(layer, history), self._reference.block(layer, history)

    def _edge_error(self, block: Any, inputs: Inputs, wanted: Hidden) -> float:
        """Chunks take it over the edge, and single steps further."""
        chunked = wanted.shape[1] - _PAST_THE_EDGE
        widths = [256] * (chunked // 256) + [chunked % 256] * (chunked % 256 > 0)
        return block_error(run_block(block, inputs, (*widths, 1)), wanted, inputs.x)

    def _check_whole(self, outputs: list[Hidden], logits: Hidden) -> None:
        """Stacking, the scan and the engine, which a single block does not use."""
        rung, on_cpu = self.rungs["whole"], self._portable.platform == "cpu"
        room = _MOST_HOST_BYTES if on_cpu else 0.8 * device_capacity(self._mesh) * self._mesh.shape["tp"]

        def size_in(dtype: Any) -> int:
            work = costs.Workload(1, TOKENS, dtype.dtype.itemsize, storage=self._ours.storage)
            return costs.held_bytes(self._spec, costs.ONE_DEVICE, work)

        fitting = [dtype for dtype in (jnp.float32, jnp.bfloat16) if size_in(dtype) < room]
        if not min(hosts.gather(len(fitting))):
            rung.skipped = "it is too large to hold " + ("on the CPU" if on_cpu else "on these devices")
            return
        size: dict[str, Any] = {"max_length": min(2 * TOKENS, self._spec.context_length), "max_batch_size": 1}
        lm = jaxllm.load(self._source, dtype=fitting[0], mesh=self._mesh, unstacked=self._options.unstacked, **size)  # type: ignore[arg-type]
        # Errors add up over the blocks, so BF16 gets twice a block's room.
        of_block = EIGHT_BIT_LIMIT if self._has_8_bit_matmuls else NARROW_LIMIT
        error, limit = (largest_error, rungs.WIDE_LIMIT) if fitting[0] == jnp.float32 else (narrow_error, 2 * of_block)
        for layer, (actual, wanted) in enumerate(
            zip(np.asarray(lm.block_outputs(self._ids), np.float32), outputs, strict=True)
        ):
            rung.record(f"block {layer}", error(actual, wanted), limit)
        step, cache = jaxllm.prefill(lm.model, jaxllm.init_cache(lm.model, 1, TOKENS), self._ids[:, :PREFILLED])
        steps = [step]
        for tokens in self._ids.T[PREFILLED:]:
            step, cache = jaxllm.decode(lm.model, cache, tokens)
            steps.append(step)
        cached = np.stack(jax.device_get(jax.device_put(steps, sharding_for(self._mesh))), axis=1)
        rung.record("the logits", error(cached, logits[:, PREFILLED - 1 :]), limit)
        rung.notes.append(f"in {lm.model.dtype}")

    def _check_tower(self) -> TowerCheck | None:
        described = self._source.description.tower
        if not described:
            return None
        check = TowerCheck(self.rungs["vision"], self._source, described, self._witness)
        check.run(self._portable, self._preferred)
        return check

    def _check_against_transformers(self, logits: Hidden, tower: TowerCheck | None) -> None:
        rung = self.rungs["transformers"]
        with rung.failing_on_error("its own run"), tempfile.TemporaryDirectory() as scratch:
            folder = self._witness.folder
            # transformers reads only safetensors, and cannot widen FP8 where a block is short.
            if self._witness.read or self._source.description.quantization:
                dtype = "float32" if self._source.description.quantization else None
                folder = Path(jaxllm.export(self._source, Path(scratch) / "exported", dtype=dtype))  # type: ignore[arg-type]
            model = peer.load_peer(folder, self._reference.window, Path(scratch))
            rung.record("the logits", largest_error(logits, peer.logits(model, self._ids)))
            if tower and tower.tokens is not None:
                theirs = peer.image_tokens(model, tower.picture.pixels)
                rung.record("the tower", largest_error(tower.tokens, theirs), tower.limit)

    @contextmanager
    def _reading(self, where: str, tensors: list[str]) -> Iterator[None]:
        """Fails the first rung if one of the tensors is at fault, and says whether one is."""
        first = self.rungs["float32"]
        try:
            yield
            fault = self._witness.fault_in(self._ours.weights, tensors)
        except JaxLLMError as error:
            fault = str(error)
        if fault:
            first.record(where, math.nan)
        if first.failed:
            first.notes.append(fault or "Its tensors are sound, so the fault is in the config, mapping or arithmetic.")


def _repeated(inputs: Inputs, rows: int) -> Inputs:
    return jax.tree.map(lambda x: x.repeat(rows, axis=0), inputs)


def _probe(source: Source) -> np.ndarray:
    """Real text if there is a tokenizer, since real weights treat random ids unlike anything that they will meet."""
    spec, tower = source.description.spec, source.description.tower
    if spec.context_length < TOKENS:
        raise JaxLLMError(f"verify needs a context of {TOKENS} tokens, and this model has {spec.context_length}.")
    plain = np.setdiff1d(np.arange(spec.vocab_size), tower.spec.markers if tower else ())
    text = source.tokenizer.encode_prompt(_TEXT) if source.tokenizer else []
    return np.array([[*text, *np.random.default_rng(0).choice(plain, TOKENS)][:TOKENS]])
