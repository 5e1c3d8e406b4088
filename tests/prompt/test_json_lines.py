"""JSON that was copied without its braces."""

import pytest

from glyph_encoder import tokenize


@pytest.mark.parametrize(
    ("prompt", "lettering"),
    [
        ('"style": "flat",', []),
        ('"style": "flat",\n"palette": "warm"', []),
        ('  "Style": "flat",\n  "Text": "OPEN"', ["OPEN"]),
        ('"style": "flat", "steps": 20, "text": "OPEN"', ["OPEN"]),
        ('A door that says "IN"\n"style": "flat",\nand a mat that says "OUT"', ["IN", "OUT"]),
        ('A poster that says "SALE". "style": "flat", "mood": "calm"', ["SALE"]),
        ('"colors": ["red", "blue"],\n"sign": {"text": "OPEN"},\n"mood": "calm"', ["OPEN"]),
        ('"scene": "a door that says "OPEN"",\n"style": "flat"', ["OPEN"]),
        ("“style”: “flat”,\n“text”: “OPEN”", ["OPEN"]),
        ('A menu board:\n"Tea": "$2"\n"Coffee": "$3"', ["Tea", "$2", "Coffee", "$3"]),
        ('A sign that says "hours": "9 to 5"', ["hours", "9 to 5"]),
        ('"open": 9 to 5, on a door', ["open"]),
    ],
)
def test_its_keys_and_settings_are_no_lettering(prompt, lettering):
    assert tokenize(prompt).lettering == lettering
