"""What comes of converting a file: some keys of a spec, and remarks on the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rainband.spec import RunSpec


@dataclass
class Conversion:
    keys: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def leave_out(self, names: Iterable[object], why: str) -> None:
        if names := list(names):
            self.remarks.append(f"left out {', '.join(map(str, names))}: {why}")

    def validated(self) -> "Conversion":
        """With each value as a spec has it. Raises `SpecError` for one that no spec may have."""
        whole = RunSpec.from_dict({"model": "model.py", **self.keys}).to_dict()
        return Conversion(_only(whole, self.keys), self.remarks)


def _only(whole: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _only(whole[key], value) if isinstance(value, Mapping) else whole[key]
        for key, value in wanted.items()
    }
