"""The GPU benchmark's graphs and diffusion stand-in, at a size that runs anywhere."""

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
    standins.write_qwen(qwen)
    standins.write_byt5(byt5)
    diffusion = tmp_path / "diffusion.safetensors"
    on_gpu.write_diffusion(diffusion, text_width=standins.SMALL_QWEN.width)
    loader = encoding(qwen.name, byt5.name, "")["clip"]
    times = on_gpu.measure(loader, diffusion, runs=1)
    assert [each.error for each in runs] == [None] * 4 + ["interrupted", None]
    assert ["latents" in str(each.outputs) for each in runs] == [0, 0, 1, 1, 0, 1]
    assert all("clip" in each.cached and "text" not in each.cached for each in runs[1:])
    # Not the runs that load the files.
    assert all(0 < found <= runs[at].seconds for found, at in zip(times, (1, 3, 5), strict=False))


def test_the_goals_are_judged():
    core, ours = on_gpu.Times(0.09, 1, 1, 0), on_gpu.Times(0.07, 0.9, 1.1, 0)
    assert [row.met for row in on_gpu.rows_of("auto", ours, core)] == [False, True, False, None]
