"""Start ComfyUI with the pack, run a workflow, and show what went to each encoder."""

import argparse
import io
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.weights import open_encoders
from . import standins, tiny_diffusion
from .graphs import encoding, node, read_latent, sampling
from .host import import_comfyui
from .locations import comfyui_dir
from .server import Server, ServerError, model_folder_flags, start_server

PROMPT = 'A theatre poster headed ‘Joe’s Diner’, with "Doors open (7:30)" below in neon'
REPOSITORY = "Comfy-Org/HunyuanImage_2.1_ComfyUI"
QWEN_NAMES = ("qwen_2.5_vl_7b_fp8_scaled.safetensors", "qwen_2.5_vl_7b.safetensors")
BYT5_NAME = "byt5_small_glyphxl_fp16.safetensors"


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    arguments = _parse(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="glyph-demo-") as folder:
            _demonstrate(arguments, Path(folder))
    except (GlyphEncoderError, ServerError) as error:
        print(f"The demo failed. {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python devtools/run.py demo",
        description=__doc__,
        epilog="Without --qwen or --download, the official files are used if they are in "
        "COMFYUI_DIR's models/text_encoders, and small random stand-ins otherwise.",
    )
    parser.add_argument("--prompt", default=PROMPT)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--qwen", type=Path, metavar="FILE", help="Qwen2.5-VL-7B's weights")
    source.add_argument(
        "--download", action="store_true", help=f"get the weights (17 GB) from {REPOSITORY}"
    )
    parser.add_argument("--byt5", type=Path, metavar="FILE", help="Glyph-ByT5's, with --qwen")
    arguments = parser.parse_args(argv)
    if arguments.byt5 and not arguments.qwen:
        parser.error("--byt5 needs --qwen")
    for path in (arguments.qwen, arguments.byt5):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def _demonstrate(arguments: argparse.Namespace, base_dir: Path) -> None:
    qwen, byt5 = _choose_weights(arguments, base_dir)
    print("Diffusion model: tiny and RANDOM, so there is a latent but no picture.")
    import_comfyui(base_dir, ["--cpu"])
    unet = base_dir / "models" / "diffusion_models" / "tiny_hunyuan_image.safetensors"
    tiny_diffusion.write_hunyuan_image(unet, _text_width(qwen))
    graph = {
        **encoding(qwen.name, byt5.name if byt5 else "none", arguments.prompt),
        **sampling(unet.name, "positive", "negative"),
        "report": node("PreviewAny", source=["positive", 1]),
    }

    print(f"\nStarting the ComfyUI in {comfyui_dir()}")
    flags = model_folder_flags(base_dir, [path.parent for path in (qwen, byt5) if path])
    with start_server(base_dir, flags=[*flags, "--cache-none"]) as server:
        print("Workflow: GlyphCLIPLoader -> GlyphTextEncode -> KSampler")
        print(f"Prompt: {arguments.prompt}")
        _run(server, graph, "First run")
        _run(server, graph, "Second run, with ComfyUI's own node cache off")


def _run(server: Server, graph: dict[str, Any], title: str) -> None:
    run = server.run(graph, timeout=3600)
    if run.error:
        raise ServerError(run.error)
    latent = read_latent(server, run)
    print(f"\n{title}")
    print(textwrap.indent(run.outputs["report"]["text"][0], "  "))
    print(f"  KSampler made a latent of {list(latent.shape)}. Whole workflow: {run.seconds:.2f} s.")


def _choose_weights(arguments: argparse.Namespace, base_dir: Path) -> tuple[Path, Path | None]:
    if arguments.download:
        byt5 = _download(BYT5_NAME)  # The small one first, to fail early.
        found: tuple[Path, Path | None] | None = _download(QWEN_NAMES[1]), byt5
    elif arguments.qwen:
        found = arguments.qwen, arguments.byt5 or _existing(arguments.qwen.with_name(BYT5_NAME))
    else:
        found = _installed_weights()
    if found:
        print(f"Qwen: {found[0]}\nByT5: {found[1] or 'none'}")
        return found
    print(
        "Encoders: small RANDOM stand-ins, which show the wiring and nothing about quality or "
        "speed.\nFor the real ones, add --qwen FILE --byt5 FILE, or --download "
        '(with make: ARGS="--download").'
    )
    return (
        standins.write_qwen(base_dir / "random_qwen.safetensors"),
        standins.write_byt5(base_dir / "random_byt5.safetensors"),
    )


def _installed_weights() -> tuple[Path, Path | None] | None:
    folder = comfyui_dir() / "models" / "text_encoders"
    for name in QWEN_NAMES:
        if qwen := _existing(folder / name):
            return qwen, _existing(folder / BYT5_NAME)
    return None


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, f"split_files/text_encoders/{name}"))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise GlyphEncoderError(
            f"Cannot download {name} from huggingface.co/{REPOSITORY}. Fetch the files another "
            f"way and name them with --qwen and --byt5. The cause: {error}"
        ) from error


def _text_width(qwen: Path) -> int:
    weights, _ = open_encoders([qwen])
    return weights.size["width"]


if __name__ == "__main__":
    sys.exit(main())
