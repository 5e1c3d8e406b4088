"""The GPU benchmark's graphs and diffusion stand-in, at a size that runs anywhere."""

from dataclasses import replace

from glyph_encoder.benchmarks import on_gpu
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.graphs import encoding
from glyph_encoder.devtools.server import Server


def test_a_side_is_measured_through_a_server(tmp_path, monkeypatch):
    runs, run = [], Server.run

    def recording(self, graph, **options):
        runs.append(run(self, graph, **options))
        return runs[-1]

    monkeypatch.setattr(Server, "run", recording)
    qwen, byt5 = (tmp_path / f"{name}.safetensors" for name in ("qwen", "byt5"))
    standins.write_qwen(qwen, replace(standins.SMALL_QWEN, vision=standins.SMALL_VISION))
    standins.write_byt5(byt5)
    diffusion = tmp_path / "diffusion.safetensors"
    on_gpu.write_diffusion(diffusion, text_width=standins.SMALL_QWEN.width)
    loader = encoding(qwen.name, byt5.name, "")["clip"]
    editor = encoding(qwen.name, "none", "", "qwen_image")["clip"]
    times = on_gpu.measure(loader, editor, diffusion, runs=1)
    assert [each.error for each in runs] == [None] * 4 + ["interrupted"] + [None] * 3
    assert ["latents" in str(each.outputs) for each in runs] == [0, 0, 1, 1, 0, 1, 0, 0]
    assert ["clip" in each.cached for each in runs] == [0, 1, 1, 1, 1, 1, 0, 1]
    assert "picture" in runs[-1].cached and not any("text" in each.cached for each in runs)
    # Not the runs that load the files.
    timed = zip(times, (1, 3, 5, 7), strict=False)
    assert all(0 < found <= runs[at].seconds for found, at in timed)


def test_the_goals_are_judged():
    core, ours = on_gpu.Times(0.09, 1, 1, 1, 0), on_gpu.Times(0.04, 0.9, 1.1, 0.09, 0)
    for size, met in ((24, [True, True, False, True]), (8, [True, False, False, True])):
        assert [row.met for row in on_gpu.rows_of("auto", size, ours, core)] == [*met, None]
