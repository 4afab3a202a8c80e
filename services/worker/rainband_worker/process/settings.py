"""What an agent tells a trainer as it starts. The agent imports this, and so no torch."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rainband.rpc.address import Address
from rainband.security import Security
from rainband_worker.process.confinement import Confinement


@dataclass(frozen=True)
class Settings:
    name: str
    device: str
    coordinator: Address
    security: Security
    """Without a token. Each form of the assignment brings the one to use."""
    folder: Path
    """Holds the unpacked bundle."""
    confinement: Confinement | None = None


SETTINGS = TypeAdapter(Settings)
