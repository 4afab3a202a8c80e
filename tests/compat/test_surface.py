"""What a release let programs import, call and type still works."""

import types
from typing import Annotated

import pydantic
import pytest
import typer

from tests.compat import surface
from tests.compat.recorded import RELEASES, read_lines

CHANGED_ON_PURPOSE = (
    "spec.mode[diloco] has outer_lr=0.7 by default",
    "rainband.spec.Diloco.momentum_with",
)
"""How the facts begin that no longer hold. Each has its upgrade step in the changelog."""


def test_the_first_release_is_recorded():
    """Or else the tests that take `release` would be skipped, and none would fail."""
    assert "43e789b" in [folder.name for folder in RELEASES]


def test_nothing_public_has_gone_or_changed(release):
    facts = read_lines(release / "surface.txt")
    released = [fact for fact in facts if not fact.startswith(CHANGED_ON_PURPOSE)]
    assert surface.breaks(released, surface.describe()) == []


def test_every_command_with_json_has_its_fields_recorded(release):
    def commands(file, marker):
        lines = read_lines(release / file)
        return {line.partition(marker)[0] for line in lines if marker in line}

    assert commands("surface.txt", " takes --json ") == commands("outputs.txt", " --json gives ")


RELEASED = "def submit(source, name=None, *, wait=True): ..."


def breaks_of(source):
    def facts(text):
        module = types.ModuleType("sdk")
        exec(text, vars(module))
        return surface.module_facts(module)

    return surface.breaks(facts(RELEASED), facts(source))


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ("", "no longer so: sdk.submit"),
        ("def send(source, name=None, *, wait=True): ...", "no longer so: sdk.submit"),
        ("def submit(source, title=None, *, wait=True): ...", "takes name by name"),
        ("def submit(source, wait=True, name=None): ...", "takes name in place 2"),
        ("def submit(source, *, name=None, wait=True): ...", "takes name in place 2"),
        ("def submit(source, /, name=None, *, wait=True): ...", "takes source by name"),
        ("def submit(source, name=None, *, wait=False): ...", "has wait=True by default"),
        ("def submit(source, name=None, *, wait=True, user): ...", "requires user"),
    ],
)
def test_an_incompatible_change_to_a_function_is_caught(changed, complaint):
    assert [line for line in breaks_of(changed) if line.endswith(complaint)]


@pytest.mark.parametrize(
    "changed",
    [
        "def submit(source, name=None, user=None, *, wait=True, **keys): ...",
        "def submit(source=None, name=None, wait=True): ...",
        f"{RELEASED}\ndef cancel(run): ...",
    ],
)
def test_an_addition_passes(changed):
    assert breaks_of(changed) == []


def test_a_renamed_flag_a_lost_variable_and_a_new_argument_are_caught():
    def released(limit: Annotated[int, typer.Option("--limit", "-n", envvar="LIMIT")] = 20): ...
    def changed(run: str, limit: Annotated[int, typer.Option("--limit", "-l")] = 20): ...

    def facts(function):
        app = typer.Typer()
        app.command()(function)
        return surface.command_facts("runs", typer.main.get_command(app))

    assert surface.breaks(facts(released), facts(changed)) == [
        "new: runs requires argument 1",
        "no longer so: runs reads --limit from LIMIT",
        "no longer so: runs takes -n with a value",
    ]


def test_a_renamed_key_and_a_new_required_one_are_caught():
    released = pydantic.create_model("Released", epochs=(int, 1))
    changed = pydantic.create_model("Changed", passes=(int, 1), owner=(str, ...))
    assert surface.breaks(*(surface.key_facts("spec", each) for each in (released, changed))) == [
        "new: spec requires owner",
        "no longer so: spec has epochs=1 by default",
        "no longer so: spec.epochs",
    ]
