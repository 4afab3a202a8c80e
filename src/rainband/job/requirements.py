"""Whether a worker's packages meet a run's `requires`."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_ON_A_WORKER = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux"}
FIXED = ("python", "torch")
"""A worker installs any other."""


def fixed_among(requires: Iterable[str]) -> list[str]:
    return [text for text in requires if _name(text) in FIXED]


def to_install(requires: Iterable[str], packages: Mapping[str, str], python: str) -> list[str]:
    """All of them, so that they stay met; or none. Only an installer sees into extras and URLs."""
    others = [text for text in requires if _name(text) not in FIXED]
    is_unknown = any(each.extras or each.url for each in map(Requirement, others))
    return others if is_unknown or unmet(others, packages, python) else []


def unmet(requires: Iterable[str], packages: Mapping[str, str], python: str) -> list[str]:
    """Each as written, with the version that is there instead. A few look-ups, once cached."""
    lacks = []
    for text in requires:
        version = python if (name := _name(text)) == "python" else packages.get(name)
        if not _is_met(text, version, python):
            lacks.append(text if version is None else f"{text} (found {version})")
    return lacks


@lru_cache(maxsize=4096)
def _name(text: str) -> str:
    return canonicalize_name(Requirement(text).name)


@lru_cache(maxsize=16_384)
def _is_met(text: str, version: str | None, python: str) -> bool:
    """A URL or an extra is met by the package itself, since a version tells no more."""
    requirement = Requirement(text)
    if not _applies(requirement, python):
        return True
    if version is None or not requirement.specifier:
        return version is not None
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _applies(requirement: Requirement, python: str) -> bool:
    short = ".".join(python.split(".")[:2])
    environment = _ON_A_WORKER | {"python_version": short, "python_full_version": python}
    try:
        return not requirement.marker or requirement.marker.evaluate(environment)
    except (ValueError, KeyError):  # a comparison that has no meaning
        return True
