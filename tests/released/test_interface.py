"""The names and flags that the manual showed stay. tests/host does the same for the nodes."""

import json
from pathlib import Path

import pytest

from glyph_encoder.devtools import interface

DATA = Path(__file__).parent / "data"


def recorded(part):
    return [
        pytest.param(name, released, id=f"{path.parent.name}-{name}")
        for path in sorted(DATA.glob("*/interface.json"))
        for name, released in json.loads(path.read_bytes())[part].items()
    ]


@pytest.mark.parametrize(("name", "released"), recorded("names"))
def test_a_public_name_keeps_its_parameters_and_new_ones_are_optional(name, released):
    found = interface.public_name(name)
    by_position = [each for each in released if not each.startswith("*")]
    assert found[: len(by_position)] == by_position
    assert set(released) <= set(found)
    assert all("=" in added for added in set(found) - set(released))


@pytest.mark.parametrize(("command", "flags"), recorded("commands"))
def test_a_command_keeps_its_flags_and_new_ones_are_optional(command, flags):
    found = interface.commands()[command]
    for flag, released in flags.items():
        assert interface.losses(released, found.pop(flag)) == [], flag
    assert not any(added["required"] for added in found.values())


def test_a_changed_default_and_a_lost_choice_are_losses():
    released = {"default": 1, "options": ["a", "b"]}
    assert interface.losses(released, {"default": 1, "options": ["a", "c", "b"], "new": 0}) == []
    assert interface.losses(released, {"default": 2, "options": ["a"]}) == ["default", "options"]
