"""A workflow saved with a release still fits the nodes."""

import json

import pytest

from glyph_encoder.devtools import interface
from glyph_encoder.devtools.links import ROOT

RELEASED = json.loads((ROOT / "tests/released/data/interface.json").read_bytes())["nodes"]
# It became a list, to serve folders. ComfyUI passes a list of one exactly as it passes a value.
RELEASED["GlyphLoadConditioning"]["outputs"][0][2] = True
# It takes a batch at once, and gives the names that ComfyUI used to collect from its calls.
RELEASED["GlyphSaveConditioning"]["takes_lists"] = True
RELEASED["GlyphSaveConditioning"]["outputs"][0][2] = True


@pytest.mark.parametrize("node", RELEASED)
def test_a_node_keeps_its_schema_and_additions_come_last(node):
    released, found = dict(RELEASED[node]), interface.nodes()[node]
    inputs, outputs = released.pop("inputs"), released.pop("outputs")
    assert interface.losses(released, found) == []
    assert found["outputs"][: len(outputs)] == outputs
    for old, new in zip(inputs, found["inputs"][: len(inputs)], strict=True):
        # The default of a list of files follows what is on disk.
        allowed = ["default"] if old["name"] == "byt5_name" else []
        assert interface.losses(old, new) in ([], allowed), old["name"]
    assert not any(added["required"] for added in found["inputs"][len(inputs) :])
