"""A lowered program as one flat graph, so that a test can follow an array through calls, loops and shard_map."""

from dataclasses import dataclass, field

from jax.extend.mlir import ir


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    maker: "Operation | None" = None
    readers: list["Operation"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Operation:
    name: str  # such as `scatter`, or `kernel` for a Pallas call
    inputs: list[Value]
    input_shapes: list[tuple[int, ...]]  # inside a shard_map, these are one device's
    attributes: dict[str, str]
    types: list[str]  # of the elements of its inputs, and then of its outputs
    outputs: list[Value] = field(default_factory=list)


class Dataflow:
    """A loop appears as one trip, which starts from the loop's inputs and gives its results."""

    def __init__(self, lowered):
        module = lowered.compiler_ir()
        functions = (op for op in module.body.operations if op.operation.name == "func.func")
        self._bodies = {function.name.value: function.regions[0].blocks[0] for function in functions}
        self.operations = []
        self.arguments = [Value(_shape(argument)) for argument in self._bodies["main"].arguments]
        self.results = self._follow(self._bodies["main"], self.arguments, {})

    def arguments_like(self, arrays):
        """The program's arguments that have those arrays' shapes. There must be one for each."""
        shapes = {array.shape for array in arrays}
        found = [argument for argument in self.arguments if argument.shape in shapes]
        assert len(found) == len(arrays)
        return found

    def kernels(self, suffix=""):
        return [op for op in self.operations if op.name == "kernel" and op.attributes["kernel_name"].endswith(suffix)]

    def _follow(self, block, arguments, outer):
        """Records the block's operations, and gives the values that it returns."""
        values = outer | dict(zip(block.arguments, arguments, strict=True))
        for view in block.operations:
            op = view.operation
            name = op.name.split(".")[-1]
            inputs = [values[operand] for operand in op.operands]
            if name == "return":
                return inputs
            if name == "call":
                outputs = self._follow(self._bodies[op.attributes["callee"].value], inputs, {})
            elif name in ("while", "manual_computation"):
                # A loop's condition comes first, so its body has the last word.
                for region in op.regions:
                    outputs = self._follow(region.blocks[0], inputs, values)
            elif name == "sharding_constraint":
                outputs = inputs
            else:
                if name == "case":
                    inputs += [value for branch in op.regions for value in self._follow(branch.blocks[0], [], values)]
                outputs = self._record(op, name, inputs)
            values.update(zip(op.results, outputs, strict=True))
        raise AssertionError("A block has no return.")

    def _record(self, op, name, inputs):
        attributes = {} if name == "constant" else {key: _text(op.attributes[key]) for key in op.attributes}
        if attributes.get("call_target_name") == "tpu_custom_call":
            name = "kernel"
        types = [str(getattr(value.type, "element_type", None)) for value in (*op.operands, *op.results)]
        operation = Operation(name, inputs, [_shape(operand) for operand in op.operands], attributes, types)
        operation.outputs = [Value(_shape(result), operation) for result in op.results]
        for value in inputs:
            value.readers.append(operation)
        self.operations.append(operation)
        return operation.outputs


def routes(value, through):
    """Each way on from `value`, as the names of its operations, up to the first that is not among `through`."""
    found = set()
    for reader in value.readers:
        rests = routes(reader.outputs[0], through) if reader.name in through else {()}
        found |= {(reader.name, *rest) for rest in rests}
    return found


def sources(values, until):
    """The nearest operations with a name in `until` that the values are computed from."""
    found, seen, waiting = set(), set(), list(values)
    while waiting:
        maker = waiting.pop().maker
        if maker is None or maker in seen:
            continue
        seen.add(maker)
        if maker.name in until:
            found.add(maker)
        else:
            waiting += maker.inputs
    return found


def _shape(value):
    return tuple(ir.RankedTensorType(value.type).shape)


def _text(attribute):
    return attribute.value if isinstance(attribute, ir.StringAttr) else str(attribute)
