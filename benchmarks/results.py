"""What a run measured, and its JSON form. Nothing here needs torch or a device."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

# The names of the contenders. cascadekv in a second dtype is named after that dtype.
OURS, OFF, ALWAYS = "ours", "off", "always"
FLAT, WRAPPER, ASSEMBLED = "FI flat", "FI cascade", "FI assembled"
FLASHINFER_MERGE = "FI merge"
TORCH = "torch"
FLASH_FLAT, FLASH_ASSEMBLED = "FA flat", "FA assembled"
FLASHINFER = (FLAT, WRAPPER, ASSEMBLED, FLASHINFER_MERGE)
FLASH_ATTENTION = (FLASH_FLAT, FLASH_ASSEMBLED)
PEERS = (*FLASHINFER, *FLASH_ATTENTION, TORCH)


@dataclass
class Ceilings:
    read_bytes_per_s: float
    flops_per_s: float
    narrow_flops_per_s: dict[str, float] = field(default_factory=dict)
    """For each dtype that a CPU multiplies in pairs of bfloat16."""

    def for_dtype(self, dtype: str) -> Ceilings:
        return Ceilings(self.read_bytes_per_s, max(self.flops_per_s, self.narrow_flops_per_s.get(dtype, 0)))

    def floor_us(self, unique_bytes: int, flops: int = 0) -> float:
        return max(unique_bytes / self.read_bytes_per_s, flops / self.flops_per_s) * 1e6


@dataclass
class Row:
    """One workload. Its dictionaries are keyed by contender."""

    name: str
    dtype: str
    shape: str
    kind: str = ""
    floor_us: float | None = None
    times_us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """The worst relative L2 error against float64."""
    notes: dict[str, str] = field(default_factory=dict)
    """Which kernels or schedule were used."""
    failures: dict[str, str] = field(default_factory=dict)

    def best(self, *contenders: str) -> float | None:
        return min((self.times_us[name] for name in contenders if name in self.times_us), default=None)

    def speedup(self, *contenders: str) -> float | None:
        """The time of the fastest of `contenders` over ours."""
        best = self.best(*contenders)
        return None if best is None or OURS not in self.times_us else best / self.times_us[OURS]

    def floor_share(self) -> float | None:
        return (
            None
            if self.floor_us is None or OURS not in self.times_us
            else self.floor_us / self.times_us[OURS]
        )


@dataclass
class Results:
    command: str
    device: str
    hardware: str
    versions: dict[str, str]
    ceilings: Ceilings
    parts: dict[str, list[Row]] = field(default_factory=dict)

    @property
    def ours_failed(self) -> bool:
        return any(name not in PEERS for rows in self.parts.values() for row in rows for name in row.failures)

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(file: Path) -> Results:
        fields = json.loads(file.read_text())
        fields["ceilings"] = Ceilings(**fields["ceilings"])
        fields["parts"] = {part: [Row(**row) for row in rows] for part, rows in fields["parts"].items()}
        return Results(**fields)
