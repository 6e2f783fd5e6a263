"""Which tensors a quantized checkpoint has for each leaf of its model."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import tensor_shapes
from checkpoints_convert.views import WHOLE as WHOLE_TENSOR
from jaxllm.checkpoints.mapping import leaves_by_path, tensor_mapping
from jaxllm.checkpoints.packing import is_shared_out, parts_for
from jaxllm.errors import JaxLLMError
from jaxllm.families.compressed_tensors import compressed_tensors_config, read_compressed_tensors
from jaxllm.families.description import Description
from jaxllm.spec.forms import WHOLE, Fp4Form
from jaxllm.spec.models import Place
from jaxllm.spec.parameter import Parameter
from jaxllm.spec.schemes import Quantization, Scheme
from jaxllm.spec.storage import Forms, Recipe, places_in

# To quantize fused experts, llm-compressor first makes each of three Linear modules.
_LINEAR_EXPERTS = {
    f"experts.{name}{own}": f"experts.{{}}.{name}_proj.{theirs}"
    for name in ("gate", "up", "down")
    for own, theirs in (("", "weight"), ("_bias", "bias"))
}


def with_tensors(quantization: Quantization, names: Collection[str]) -> Quantization:
    """What the config says, overruled by the names of the tensors that the files have."""
    stored = set()
    for parts in map(parts_for, {scheme for _, scheme in quantization.schemes}):
        scaled = (name.removesuffix(parts["scales"].suffix) for name in names if name.endswith(parts["scales"].suffix))
        stored |= {name for name in scaled if parts["codes"].name_for(name) in names}
    has_linear_experts = any("experts.0.down_proj.weight" in name for name in names)
    return replace(quantization, in_files=frozenset(stored), has_linear_experts=has_linear_experts)


def in_compressed_tensors(description: Description, recipe: Recipe, tensors: Mapping[str, TensorInfo]) -> Description:
    """The same model in a checkpoint whose layers' matrices follow `recipe`. `tensors` include the carried ones.

    Other libraries go by the config alone, so it names each Linear module that stays as it is.
    """
    leaves, parameters = leaves_by_path(description), description.spec.parameters
    own = [path for path, x in parameters.items() if x.quantizes and path != "head"]  # an embedding is no Linear
    shapes = {name: info.shape for name, info in tensors.items()} | tensor_shapes([*leaves.values()])
    kept = shapes.keys() - {name for path in own for name in leaves[path].tensors}
    matrices = {name for name in kept if name.endswith(".weight") and len(shapes[name]) == 2}
    modules = (
        description.module_name(x).removesuffix(".weight") for x in matrices | {description.model_tensors["head"]}
    )
    config = compressed_tensors_config(recipe.form_for(description.spec), sorted(modules))
    return replace(
        description,
        portable_config=description.portable_config | {"quantization_config": config},
        quantization=read_compressed_tensors(config, None, "The config"),
        quantize=None,
    )


def stored_leaves(description: Description) -> list[Leaf]:
    """Those that its config implies."""
    return Layout(description).leaves if description.quantization else tensor_mapping(description)


class Layout:
    def __init__(self, description: Description) -> None:
        assert description.stored_as
        self._description = description
        self._quantization = description.stored_as
        # Readers ask for these with each block, and a leaf may have thousands of tensors.
        self._sources: dict[Leaf, Leaf] = {}
        self._parts: dict[Leaf, dict[str, Leaf]] = {}
        self.schemes: dict[str, Scheme] = {}  # by the matrix's name, for carried ones too
        self._by_place: dict[Place, Scheme] = {}
        for path, leaf in leaves_by_path(description).items():
            self._add(path, self.source(leaf), description.spec.parameters[path])
        self._shapes = tensor_shapes([*map(self.source, tensor_mapping(description))])
        for name in sorted((self._quantization.in_files or frozenset()) - self._shapes.keys()):
            if re.fullmatch(description.carried, name) and (scheme := self._scheme_of(name, "Linear")):
                self.schemes[name] = scheme

    @cached_property
    def forms(self) -> Forms:
        """As devices hold them. A block that two parts of a fused matrix share is cut, and repeats its scale."""
        forms, spec = Forms(), self._description.spec
        for path, leaf in leaves_by_path(self._description).items():
            for place in places_in(spec, path):
                if scheme := self._by_place.get(place):
                    rows, columns = scheme.form.block
                    cut = rows if rows == WHOLE else math.gcd(rows, self.source(leaf).view.start)
                    forms[place] = scheme.form if cut == rows else replace(scheme.form, block=(cut, columns))
        return forms

    @cached_property
    def model_leaves(self) -> list[Leaf]:
        """The model's leaves, in stacks whose layers have the same schemes."""
        return tensor_mapping(replace(self._description, spec=self._description.spec.split_by(self._by_place)))

    @cached_property
    def leaves(self) -> list[Leaf]:
        """Those that are stored."""
        return [part for leaf in self.model_leaves for part in self.parts(leaf).values()]

    @property
    def carried(self) -> str:
        """The description's pattern, and the other tensors of the quantized matrices that it matches."""
        pattern = self._description.carried
        parts = (part.name_for(x) for x in self.carried_matrices for part in parts_for(self.schemes[x]).values())
        return "|".join([pattern, *(re.escape(name) for name in parts if not re.fullmatch(pattern, name))])

    @property
    def carried_matrices(self) -> list[str]:
        return [name for name in self.schemes if name not in self._shapes]

    def scheme(self, leaf: Leaf) -> Scheme | None:
        """That of the leaf's first layer."""
        return self.schemes.get(self.source(leaf).tensors[0])

    def is_uniform(self, leaf: Leaf) -> bool:
        tensors = self.source(leaf).tensors
        firsts = tensors[:: len(tensors) // leaf.shape[0]] if leaf.stacked else tensors
        return len({self.schemes.get(name) for name in firsts}) == 1

    def matrix_shape(self, leaf: Leaf) -> tuple[int, ...]:
        """That of the leaf together with the others that share its tensors."""
        source = self.source(leaf)
        shape = self._shapes.get(source.tensors[0], source.part_shape)
        return (*leaf.shape[:-2], shape[-1 if source.view.transposed else -2], leaf.shape[-1])

    def source(self, leaf: Leaf) -> Leaf:
        """The leaf, with the tensors that this checkpoint would have for it if it were not quantized."""
        if leaf not in self._sources:
            self._sources[leaf] = _with_linear_experts(leaf) if self._has_linear_experts else leaf
        return self._sources[leaf]

    def parts(self, leaf: Leaf) -> dict[str, Leaf]:
        """The stored leaves of a uniform one, by the names of their parts. One that is not quantized has just ""."""
        if not (scheme := self.scheme(leaf)):
            return {"": self.source(leaf)}
        if leaf not in self._parts:
            self._parts[leaf] = {name: self._part(leaf, scheme, name) for name in parts_for(scheme)}
        return self._parts[leaf]

    def _part(self, leaf: Leaf, scheme: Scheme, name: str) -> Leaf:
        source, part = self.source(leaf), parts_for(scheme)[name]
        view, matrix = WHOLE_TENSOR, self.matrix_shape(leaf)
        if is_shared_out(scheme, name):
            assert part.packing.row_axis
            view, matrix = replace(source.view, axis=part.packing.row_axis, transposed=False), leaf.shape
        shape = part.shape_for(scheme.form.shape_of(name, matrix))
        path = leaf.path + (part.suffix if scheme.convention == "jaxllm" else f".{name}")
        tensors = tuple(map(part.name_for, source.tensors))
        sharded_axis = source.sharded_axis if (source.sharded_axis or 0) < len(shape) else None
        return Leaf(path, shape, tensors, source.stacked, view, sharded_axis, part.dtypes)

    @cached_property
    def _has_linear_experts(self) -> bool:
        """Without the files, that is assumed if compressed-tensors would then quantize some."""
        if self._quantization.in_files is not None:
            return self._quantization.has_linear_experts
        if self._quantization.schemes[0][1].convention not in ("packed", "unpacked"):
            return False
        stacks = (leaf for path, leaf in leaves_by_path(self._description).items() if path.endswith("experts.down"))
        layers = (_with_linear_experts(layer) for leaf in stacks for layer in leaf.layers)
        return any(self._scheme_of(layer.tensors[0], "Linear") for layer in layers)

    def _add(self, path: str, source: Leaf, parameter: Parameter) -> None:
        if parameter.kind not in ("matrix", "embedding"):
            return
        is_table = parameter.kind == "embedding" and path != "head"
        kind = None if not parameter.quantizes else "Embedding" if is_table else "Linear"
        for entry, place in enumerate(places_in(self._description.spec, path)):
            first, *others = tensors = source.layer(entry).tensors
            scheme = self._scheme_of(first, kind)
            if self._quantization.in_files is not None:
                for other in others:
                    if self._scheme_of(other, kind) != scheme:
                        raise JaxLLMError(f"{first} and {other} are not quantized alike, as a layer's experts must be.")
            if scheme:
                _check_columns(scheme, first, parameter.shape[-1])
                self._by_place[place] = scheme
                self.schemes |= dict.fromkeys(tensors, scheme)

    def _scheme_of(self, tensor: str, kind: str | None) -> Scheme | None:
        spellings = [name.removesuffix(".weight") for name in (tensor, self._description.module_name(tensor))]
        return self._quantization.scheme_for(tensor, spellings, kind)


def _with_linear_experts(leaf: Leaf) -> Leaf:
    name = leaf.path.split(".", 3)[-1]
    if leaf.stacked != 1 or name not in _LINEAR_EXPERTS:
        return leaf
    layers = (tensor.rpartition("experts.")[0] for tensor in leaf.tensors)
    names = (layer + _LINEAR_EXPERTS[name].format(expert) for layer in layers for expert in range(leaf.shape[1]))
    return replace(leaf, tensors=tuple(names), stacked=2, view=WHOLE_TENSOR)


def _check_columns(scheme: Scheme, tensor: str, columns: int) -> None:
    """No tensor of codes ends in part of an entry, and FP4 has no short blocks."""
    form, packing = scheme.form, parts_for(scheme)["codes"].packing
    shape = form.shape_of("codes", (1, 1, columns))
    stored = packing.unpacked_shape(packing.packed_shape(shape))[-1] * form.codes_a_byte
    if stored != columns or (isinstance(form, Fp4Form) and columns % form.block[1]):
        raise JaxLLMError(f"{tensor} has {columns} inputs, which do not fill whole words or blocks of {form.name}.")
