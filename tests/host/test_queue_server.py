"""A real queue in a real server."""

import time

import torch

from glyph_encoder.devtools.graphs import encoding, node, sampling
from glyph_encoder.text_encoders.conditioning_file import load_conditioning


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_queued_prompts_are_encoded_with_the_first(
    server, qwen_file, qwen_fp8_file, byt5_file, hunyuan_image_file
):
    def graph(subject, cache=True):
        made = encoding(qwen_fp8_file.name, byt5_file.name, ["text", 0])
        made["clip"]["inputs"] |= {"cache": cache, "device": "cpu"}
        made["text"] = node(
            "StringConcatenate", string_a=subject, string_b='"SALE"', delimiter=", "
        )
        save = node("GlyphSaveConditioning", conditioning=["positive", 0], filename_prefix="queued")
        return made | {"save": save}

    def saved(outputs):
        name = outputs["save"]["text"][0].removesuffix(" [output]")
        return load_conditioning(server.base_dir / "output" / name)

    # The others pile up behind a job that would take minutes, until it is cancelled.
    long = encoding(qwen_file.name, byt5_file.name, "a long job")
    long |= sampling(hunyuan_image_file.name, "positive", "negative", steps=10_000)
    blocker = {"prompt_id": server.post("/prompt", {"prompt": long})["prompt_id"]}
    subjects = ["a queued fox", "a queued owl at night", "a queued hare"]
    jobs = [server.post("/prompt", {"prompt": graph(each)})["prompt_id"] for each in subjects]
    wait_for(
        lambda: server.post("/interrupt", blocker) or server.get(f"/history/{blocker['prompt_id']}")
    )
    outputs = [wait_for(lambda it=it: server.get(f"/history/{it}"))[it]["outputs"] for it in jobs]

    statuses = [each["positive"]["glyph_status"][0] for each in outputs]
    assert "Queued prompts encoded with it: 2" in statuses[0]
    assert all("Cache: hit, in" in each for each in statuses[1:])
    alone = saved(server.run(graph(subjects[1], cache=False)).outputs)
    torch.testing.assert_close(saved(outputs[1]), alone, rtol=0, atol=0)
