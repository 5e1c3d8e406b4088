"""The names and flags that the manual showed stay. tests/host does the same for the nodes."""

import json
from pathlib import Path

import pytest

from glyph_encoder.devtools import interface

RELEASED = json.loads((Path(__file__).parent / "data" / "interface.json").read_bytes())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_parameters_and_new_ones_are_optional(name):
    released, found = RELEASED["names"][name], interface.public_name(name)
    by_position = [each for each in released if not each.startswith("*")]
    assert found[: len(by_position)] == by_position
    assert set(released) <= set(found)
    assert all("=" in added for added in set(found) - set(released))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_new_ones_are_optional(command):
    found = interface.commands()[command]
    for flag, released in RELEASED["commands"][command].items():
        assert interface.losses(released, found.pop(flag)) == [], flag
    assert not any(added["required"] for added in found.values())


def test_a_changed_default_and_a_lost_choice_are_losses():
    released = {"default": 1, "options": ["a", "b"]}
    assert interface.losses(released, {"default": 1, "options": ["a", "c", "b"], "new": 0}) == []
    assert interface.losses(released, {"default": 2, "options": ["a"]}) == ["default", "options"]
