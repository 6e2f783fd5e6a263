"""Accelerators, by their makers' figures. The latencies are rough assumptions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxllm.errors import JaxLLMError
from jaxllm.spec.forms import MatmulKernel

GIB = 2**30
LARGEST_GPU_SHARE = 0.95  # the command line lets JAX take this much of the cards below
_GPU_SHARE = LARGEST_GPU_SHARE * GIB
_GPUS_A_HOST = 8
_HOP_SECONDS = 1e-6  # between neighbouring TPU chips
_SWITCH_SECONDS = 5e-6  # through NVSwitch
_NETWORK_SECONDS = 2e-5


@dataclass(frozen=True)
class Chip:
    """One JAX device. Rates are a second, and links are counted one way."""

    kind: str  # a regular expression for JAX's `device_kind`
    memory: float  # bytes that a program may use
    memory_rate: float
    flop_rate: float  # dense BF16
    link_rate: float
    network_rate: float  # beyond the slice, or the host's NVLink
    torus: int = 0  # the dimensions of a TPU's links
    speed_ups: Mapping[MatmulKernel, float] = field(default_factory=dict, hash=False)  # of 8-bit matmuls over BF16's


# The GPUs are the whole SXM cards. PCIe, NVL and 40 GB cards are slower or smaller, and count as unknown.
CHIPS = {
    "v4": Chip("TPU v4$", 30.75 * GIB, 1.2e12, 275e12, 45e9, 6.25e9, torus=3),
    "v5e": Chip("TPU v5 lite|TPU v5e", 15.75 * GIB, 819e9, 197e12, 45e9, 3.125e9, torus=2, speed_ups={"int8": 2}),
    "v5p": Chip("TPU v5p?$", 95.74 * GIB, 2.765e12, 459e12, 90e9, 6.25e9, torus=3, speed_ups={"int8": 2}),
    "v6e": Chip("TPU v6 lite|TPU v6e", 31.24 * GIB, 1.64e12, 918e12, 90e9, 12.5e9, torus=2, speed_ups={"int8": 2}),
    "v7x": Chip("TPU7x", 94.74 * GIB, 3.685e12, 1153e12, 45e9, 6.25e9, torus=3, speed_ups={"fp8": 2}),  # half a chip
    # These three have the figures in JAX's `tpu_info`, where TPU7 equals TPU7x and TPU8's memory is the whole HBM.
    # It says nothing of links, so v7x's stand in.
    "v7": Chip("TPU7$", 94.74 * GIB, 3.685e12, 1153e12, 45e9, 6.25e9, torus=3, speed_ups={"fp8": 2}),  # half a chip
    "v8i": Chip("TPU8i", 154.5e9, 4.3e12, 550.5e12, 45e9, 6.25e9, torus=3, speed_ups={"fp8": 8}),  # half a chip
    "v8t": Chip("TPU8t", 231e9, 6.4e12, 996.1e12, 45e9, 6.25e9, torus=3, speed_ups={"fp8": 6}),
    "a100": Chip("A100-SXM4-80GB$", 79.2 * _GPU_SHARE, 2.039e12, 312e12, 300e9, 25e9, speed_ups={"int8": 2}),
    "h100": Chip(
        "H100 80GB HBM3$|H100-SXM5?-80GB$",
        79.2 * _GPU_SHARE,
        3.35e12,
        989e12,
        450e9,
        50e9,
        speed_ups={"fp8": 2, "int8": 2},
    ),
    "h200": Chip(r"\bH200$", 139.8 * _GPU_SHARE, 4.8e12, 989e12, 450e9, 50e9, speed_ups={"fp8": 2, "int8": 2}),
    "b200": Chip(r"\bB200$", 178.3 * _GPU_SHARE, 7.7e12, 2250e12, 900e9, 50e9, speed_ups={"fp8": 2, "int8": 2}),
}
_NAMED_BY_CORES = ("v4", "v5p")  # their two cores are one device
COUNTED_BY_DEVICES = ("v7", "v8i", "v8t")  # the shapes of their slices are not known here
# Google Cloud's names for accelerators and machines, as patterns, with ours.
_CLOUD_NAMES = {
    r"v5litepod|v5lite": "v5e",
    r"tpu7x-standard-4t": "v7x-8",
    r"tpu(7x?|8[it])": r"v\1",
    r"ct4p-hightpu-4t": "v4-8",
    r"ct5p-hightpu-4t": "v5p-8",
    r"ct5lp-hightpu-(\d)t": r"v5e-\1",
    r"ct6e-standard-(\d)t": r"v6e-\1",
    r"a2-ultragpu-(\d)g": r"a100-\1",
    r"a3-(?:high|mega|edge)gpu-(\d)g": r"h100-\1",
    r"a3-ultragpu-(\d)g": r"h200-\1",
    r"a4-highgpu-(\d)g": r"b200-\1",
}


@dataclass(frozen=True)
class Hardware:
    name: str  # of the chip
    devices: int
    linked: int  # devices that share the fast links

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        """Reads a TPU slice's name, such as v6e-8, or a GPU's with a count, such as h100-16."""
        ours = text.lower()
        for pattern, replacement in _CLOUD_NAMES.items():
            ours = re.sub(pattern, replacement, ours)
        match = re.fullmatch(r"([a-z0-9]+?)(?:[-x]([1-9][0-9]{0,3}))?", ours)
        if not match or match[1] not in CHIPS:
            raise JaxLLMError(
                f"Cannot read hardware {text!r}. Give one of {', '.join(CHIPS)} and a count, like v6e-8 or h100-2."
            )
        name, is_tpu = match[1], bool(CHIPS[match[1]].torus)
        count = int(match[2] or (8 if is_tpu else 1))
        if CHIPS[name].torus == 3 and count % 8 and name not in COUNTED_BY_DEVICES:
            raise JaxLLMError(f"There is no {text}: a {name} slice is named by its cores, which come in eights.")
        if CHIPS[name].torus == 2 and count not in (1, 4, 8, 16, 32, 64, 128, 256):
            raise JaxLLMError(f"There is no {text}: a {name} slice has 1 chip, or a power of two from 4 to 256.")
        devices = count // 2 if name in _NAMED_BY_CORES else count
        return cls(name, devices, devices if is_tpu else min(devices, _GPUS_A_HOST))

    @classmethod
    def of(cls, device_kind: str, devices: int, linked: int) -> "Hardware | None":
        return next((cls(name, devices, linked) for name, c in CHIPS.items() if re.search(c.kind, device_kind)), None)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    def __str__(self) -> str:
        return f"{self.name}-{self.devices * (2 if self.name in _NAMED_BY_CORES else 1)}"

    def gather_seconds(self, whole_bytes: float, group: int, reach: int) -> float:
        """One all-gather or reduce-scatter, which is half an all-reduce, by `group` devices spread over `reach`."""
        if group == 1:
            return 0.0
        chip, moved = self.chip, whole_bytes * (group - 1) / group
        if reach > self.linked:
            # The devices of one host or slice share out what has to cross the network.
            side_by_side = max(self.linked * group // reach, 1)
            return _NETWORK_SECONDS + moved / min(side_by_side * chip.network_rate, chip.link_rate)
        if not chip.torus:
            return _SWITCH_SECONDS + moved / chip.link_rate
        return _HOP_SECONDS * chip.torus * (group ** (1 / chip.torus) - 1) + moved / (2 * chip.link_rate)
