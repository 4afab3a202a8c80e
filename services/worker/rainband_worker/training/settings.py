"""What an agent tells a trainer before its assignment."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rainband.rpc.address import Address
from rainband.security import Security


@dataclass(frozen=True)
class Settings:
    name: str
    device: str
    coordinator: Address
    security: Security
    folder: Path
    """Holds the unpacked bundle."""


SETTINGS = TypeAdapter(Settings)
