"""`--template` and `--lettering-column`."""

import json

import pandas as pd
import pytest
import torch

from glyph_encoder import TextEncoder, tokenize
from glyph_encoder.corpus import ConditioningDataset
from glyph_encoder.corpus.errors import SourceError

TEMPLATE = 'A {Item} on a shelf, labelled "{name}", under a sign "SALE"'
VALUES = ['27" TV', "{Item}", "no", "“Joe’s” <b>", r"\1 \g<0>", "12"]
FRAME = pd.DataFrame({"item": VALUES, "name": VALUES})
WRITERS = {
    "a.csv": FRAME.to_csv,
    "a.json": FRAME.to_json,
    "a.xlsx": FRAME.to_excel,
    "a.parquet": FRAME.to_parquet,
    "a.txt": lambda path: FRAME.to_csv(path, sep="\t", index=False),
}


@pytest.mark.parametrize("rules", ["standard", "vendor", "comfyui"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_value_changes_neither_the_template_nor_its_lettering(command, tmp_path, name, rules):
    WRITERS[name](tmp_path / name)
    run = command(
        "encode", tmp_path / name, "--template", TEMPLATE, "--rules", rules, "--dry-run", "--list"
    )
    assert [(entry["prompt"], entry["lettering"]) for entry in run.listed] == [
        (f'A {value} on a shelf, labelled "{value}", under a sign "SALE"', [value, "SALE"])
        for value in VALUES
    ]


@pytest.mark.parametrize("rules", ["standard", "vendor"])
def test_a_caption_keeps_its_own_quotes_unless_the_template_quotes_it(read, rules):
    lines = 'A door that says "OPEN"\nA 27" TV\n'
    prompts = read("a.txt", lines, template='A tag "A", {caption}, a tag "Z"').prompts
    lettering = [tokenize(prompt, rules=rules).lettering for prompt in prompts]
    assert lettering == [["A", "OPEN", "Z"], ["A", "Z"]]
    prompts = read("a.txt", template='A sign "{caption}"').prompts
    assert [tokenize(p, rules=rules).lettering for p in prompts] == [
        [x] for x in lines.splitlines()
    ]


def test_a_trigger_word_goes_before_any_sources_prompt(read, make_tree):
    tree = make_tree({"cats/a.png": "", "cats/a.txt": "A cat"})
    readings = [
        read(tree, template="ohwx, {caption}"),
        read("a.csv", "id,text\n1,A cat\n2,\n", template="ohwx, {caption}"),
        read("a.json", json.dumps(["A cat"]), template="ohwx, {caption}"),
        read("metadata.csv", "a|A cat\n", template="ohwx, {caption}"),
    ]
    assert [reading.prompts for reading in readings] == [["ohwx, A cat"]] * 4


def test_other_braces_stay_and_a_blank_value_is_told(read):
    reading = read("a.csv", "a,b\nx,\n", template='{"text": "{a}{b}"} {red|blue} {{a}}')
    assert reading.prompts == ['{"text": "x"} {red|blue} {a}']
    assert "{b}" in reading.notices[0].message


@pytest.mark.parametrize(
    ("name", "template", "message"),
    [
        ("a.csv", "{item} {nmae}", r"'nmae'.*'item', 'name'"),
        ("a.csv", "A jar", "needs a name in braces"),
        ("a.txt", "{colour}", "'colour'"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(read, name, template, message):
    with pytest.raises(SourceError, match=message):
        read(name, "item,name\njar,JAM\n", template=template)


def test_a_columns_lettering_is_what_gets_encoded(encode, tmp_path, out, encoder_files):
    prompt = 'A door that says "OPEN"'
    given = ['27" TV\nSALE', "SHUT", ""]
    pd.DataFrame({"prompt": prompt, "text": given}).to_csv(tmp_path / "a.csv", index=False)
    assert (
        encode(tmp_path / "a.csv", "--lettering-column", "text", "--precision", "exact").status == 0
    )
    encoder = TextEncoder.load(*encoder_files, precision="exact", device="cpu")
    expected = encoder.encode_tokens([tokenize(prompt, lettering=text or None) for text in given])
    for item, result in zip(ConditioningDataset(out), expected, strict=True):
        assert item["lettering"] == result.tokens.lettering
        torch.testing.assert_close(item["glyphs"], result.glyphs[0], atol=1e-4, rtol=1e-4)
