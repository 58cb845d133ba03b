"""The chips that Tensorway knows, and the peak that MFU is measured against."""

import re
from dataclasses import dataclass

from tensorway.runs.schema import HardwareInfo


@dataclass(frozen=True)
class Chip:
    name: str
    pattern: str
    bf16_tflops: int
    """Dense, without sparsity."""
    memory_gb: float
    fp8_tflops: int | None = None

    @property
    def is_tpu(self) -> bool:
        return self.name.startswith("TPU")


# The first match wins.
CHIPS = (
    Chip("A100 40GB", r"a100\b.*\b40 ?gb?", 312, 40),
    Chip("A100", r"a100", 312, 80),
    Chip("H100 PCIe", r"h100\b.*\bpcie", 756, 80, fp8_tflops=1513),
    Chip("H100 SXM", r"h100(?!.*\bnvl)", 989, 80, fp8_tflops=1978),
    Chip("H200", r"h200(?!.*\bnvl)", 989, 141, fp8_tflops=1978),
    Chip("B200", r"b200", 2250, 180, fp8_tflops=4500),
    Chip("TPU v4", r"tpu ?v4|^v4", 275, 32),
    Chip("TPU v5e", r"(tpu ?)?v5(e| ?lite(pod)?)", 197, 16),
    Chip("TPU v5p", r"(tpu ?)?v5p", 459, 95),
    Chip("TPU v6e", r"(tpu ?)?v6(e| ?lite)|trillium", 918, 32),
)


def find_chip(text: str | None) -> Chip | None:
    """Reads names as people and drivers write them: h100, NVIDIA H100 80GB HBM3, v5p-128."""
    words = re.sub(r"[\W_]+", " ", (text or "").lower())
    return next((chip for chip in CHIPS if re.search(rf"\b(?:{chip.pattern})\b", words)), None)


def peak_tflops(hardware: HardwareInfo, precision: str | None) -> float | None:
    chip = find_chip(hardware.chip_name)
    if chip and chip.fp8_tflops and re.search(r"fp8|float8", (precision or "").lower()):
        return chip.fp8_tflops
    return hardware.bf_16_tflops or (chip.bf16_tflops if chip else None)
