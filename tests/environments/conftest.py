"""Rainband's wheel, installed beside other Pythons and dependencies than the developers'.

The environments stay between runs. Each run brings them up to date, and installs the wheel anew.
"""

import os
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.pages import ROOT

HOME = Path(os.environ.get("TEST_ENVIRONMENTS", ROOT / "build" / "environments"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Each torch brings the one triton that it works with, so that extra has no floor to try.
EXTRAS = ("bayesian", "examples", "lightning", "tensorboard", "test", "transformers")
REQUIREMENTS = PROJECT["dependencies"] + [
    each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]
]
OLDEST_PYTHON, NEWEST_PYTHON = PROJECT["requires-python"].removeprefix(">="), "3.14"
OLD_SQLITE = "3.26"
DESCRIBE = """
import platform, sqlite3
from importlib.metadata import version
print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}", end=", ")
print(", ".join(f"{name} {version(name)}" for name in ("torch", "grpcio", "protobuf", "typer")))
"""


def run(*command, status=0, **options):
    """Gives all that it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout


@dataclass
class Environment:
    prefix: Path
    variables: dict

    def __call__(self, program, *arguments, **options):
        return run(self.prefix / "bin" / program, *arguments, env=self.variables, **options)


def uv(*arguments):
    """It unpacks gigabytes several times as fast as pip, and environments share its files."""
    program = HOME / "uv" / "bin" / "uv"
    if not program.exists():
        run(sys.executable, "-m", "pip", "install", "--target", HOME / "uv", "uv")
    return run(program, "--cache-dir", HOME / "cache", *arguments)


def from_conda_forge(name, *packages):
    prefix = HOME / name
    if not (prefix / ".installed").exists():
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages)
        (prefix / ".installed").touch()
    return prefix


def conda():
    prefix = from_conda_forge(f"conda-{NEWEST_PYTHON}", f"python={NEWEST_PYTHON}")
    uv("pip", "install", "-p", prefix, "-c", ROOT / "constraints.txt", *REQUIREMENTS)
    return prefix, {}


def floors():
    """What the dependencies themselves need is left to be the newest, as a user would get it."""
    prefix = from_conda_forge(f"floors-{OLDEST_PYTHON}", f"python={OLDEST_PYTHON}")
    pins = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in REQUIREMENTS]
    assert all("==" in pin for pin in pins)
    assert "yanked" not in uv("pip", "install", "-p", prefix, *pins)
    sqlite = from_conda_forge(f"sqlite-{OLD_SQLITE}", f"sqlite={OLD_SQLITE}")
    # Python's own comes second, only for functions that it links to and Rainband never calls.
    return prefix, {"LD_PRELOAD": f"{sqlite}/lib/libsqlite3.so.0:{prefix}/lib/libsqlite3.so.0"}


def newest():
    prefix = HOME / "newest"
    if not (prefix / "bin" / "python").exists():
        uv("venv", "-p", sys.executable, prefix)
    uv("pip", "install", "-p", prefix, "--upgrade", *REQUIREMENTS)
    return prefix, {}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "-p", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session", params=[conda, floors, newest])
def environment(request, wheel, private_environment):
    prefix, own = request.param()
    uv("pip", "install", "-p", prefix, "--reinstall", "--no-deps", wheel)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment = Environment(prefix, inherited | own | {"RAINBAND_TOKEN": "secret"})
    versions = environment("python", "-c", DESCRIBE).strip()
    assert not own or f"SQLite {OLD_SQLITE}." in versions
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{request.param.__name__}: {versions}")
    return environment
