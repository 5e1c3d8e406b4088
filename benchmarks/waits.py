"""What a user waits for apart from encoding: ComfyUI's start, compiling, and cache hits."""

import asyncio
import logging
import tempfile
import time
from pathlib import Path

import torch

from ..devtools.graphs import encoding, node
from ..devtools.host import import_comfyui
from ..devtools.links import link_pack
from ..devtools.server import model_folder_flags, start_server
from ..text_encoders.cpu import compiled
from ..text_encoders.cpu.tiled import TiledMatrix, matmul_dtype
from ..text_encoders.options import Options
from ..text_encoders.weights import StoredTensor
from . import prompts
from .measuring import seconds_of


def start_seconds() -> float:
    """How long ComfyUI takes to load the pack, compiling it. It wants a process of its own."""
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name:
        import_comfyui(Path(name), ["--cpu"])
        import server

        import nodes

        logging.disable(logging.WARNING)
        loop = asyncio.new_event_loop()
        server.PromptServer(loop)
        loop.run_until_complete(nodes.init_extra_nodes(False, False))  # ComfyUI's own
        pack = link_pack(Path(name), "glyph-encoder")
        start = time.perf_counter()
        if not loop.run_until_complete(nodes.load_custom_node(str(pack))):
            raise RuntimeError("ComfyUI could not load the pack.")
        return time.perf_counter() - start


def compile_seconds() -> float:
    """For `balanced` on an fp8 file, and an fp16 ByT5. It wants a process of its own."""
    x = torch.ones(64, 64)

    def use_each_kernel() -> None:
        for precision, storage in (("balanced", torch.float8_e4m3fn), ("exact", torch.float16)):
            stored = StoredTensor(x.to(storage), tuple(x.shape))
            TiledMatrix(stored, matmul_dtype(precision)).multiply(x)
        compiled.attend(*[x[None, None]] * 4)
        compiled.rope(x[:, None], torch.ones(64, 1, 2, 2, 32), torch.empty(64, 1, 64))
        for activation in ("silu", "gelu"):
            compiled.gate(compiled.rms_norm(x, x[0], 1e-6), x, activation)

    return seconds_of(use_each_kernel)


def hit_seconds(qwen: Path, byt5: Path, runs: int) -> float:
    """Stock `CLIPTextEncode` on a cached prompt. It wants a process of its own."""
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name, torch.inference_mode():
        import_comfyui(Path(name), ["--cpu"])
        import nodes

        from ..nodes.adapter.loading.loaders import load_target

        options = Options("hunyuan_image", "standard", "balanced", "auto")
        clip = load_target([qwen, byt5], options, cache=True)
        prompt = prompts.usual()
        nodes.CLIPTextEncode().encode(clip, prompt)
        return min(
            seconds_of(lambda: nodes.CLIPTextEncode().encode(clip, prompt)) for _ in range(runs)
        )


def first_hit_seconds(qwen: Path, byt5: Path, runs: int) -> float:
    """From queueing a loader and a cached prompt on a server that has just started, to the end."""
    graph = encoding(qwen.name, byt5.name, prompts.usual())
    graph["report"] = node("PreviewAny", source=["positive", 1])
    seconds = []
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name:
        flags = model_folder_flags(Path(name), [qwen.parent])
        for restart in range(runs + 1):
            with start_server(Path(name), flags=flags) as server:
                run = server.run(graph, timeout=3600)
            if run.error or (restart and "Cache: hit," not in run.outputs["report"]["text"][0]):
                raise RuntimeError(f"The graph failed or missed the cache. {run.error or ''}")
            seconds.append(run.seconds)
    return min(seconds[1:])
