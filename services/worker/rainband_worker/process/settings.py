"""What an agent tells a trainer as it starts. The agent imports this, and so no torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rainband.security import Security
from rainband_worker.process.confinement import Confinement
from rainband_worker.process.environment import Environment


@dataclass(frozen=True)
class Settings:
    name: str
    device: str
    security: Security
    """Without a token. Each form of the assignment brings the one to use."""
    folder: Path
    """Holds the unpacked bundle."""
    confinement: Confinement | None = None
    environment: Environment | None = None
    installs: bool = False
    """This process only gets the environment ready for the trainer."""

    def to_json(self) -> str:
        """Unlike pydantic's, it can hold a path that is not UTF-8. The paths are absolute, since a
        project's trainer has another working directory."""
        return json.dumps(asdict(self), default=lambda path: str(path.absolute()))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Settings":
        return _SETTINGS.validate_python(json.loads(text))


_SETTINGS = TypeAdapter(Settings)
