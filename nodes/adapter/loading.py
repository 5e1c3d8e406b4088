"""From files and a loader's choices to a CLIP, under ComfyUI's command-line flags."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Any

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch
from comfy.cli_args import args as flags

from ...text_encoders.buffers import CPU
from ...text_encoders.cache.location import cache_folder
from ...text_encoders.cache.store import DiskStore
from ...text_encoders.combined import fitted, open_pair
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.families import GLYPH_BYT5
from ...text_encoders.options import Options
from ...text_encoders.prompt import Target, get_target
from ...text_encoders.weights import EncoderWeights, open_for_host
from ...text_encoders.weights.for_host import (
    TWO_OF_A_KIND,
    are_of_distinct_kinds,
    check_readable,
    lacks_tokenizer,
)
from . import side, stock
from .assembly import assemble, outline_of
from .clip import GlyphCLIP
from .combined import CombinedModel
from .gpu import can_read
from .host import ComfyHost
from .shared import Shared

_log = logging.getLogger(__name__)

Loader = Callable[[Sequence[Path], Options, bool], Any]


def load_target(paths: Sequence[Path], options: Options, cache: bool) -> GlyphCLIP:
    """For Glyph CLIP Loader."""
    target = get_target(options.target)
    text, glyphs = open_pair(paths, options, ComfyHost, not flags.disable_mmap)
    fitted(target.taps, text)
    text, kind = _narrowed(text), next(iter(target.loader_types), "")
    new_shared = functools.partial(_shared, load_target, paths, options, cache, kind, [text])
    if _is_built_by_comfyui(target):
        shared = new_shared()
        try:  # the target has said what it is
            outline = outline_of(text, as_published=True)
            clip = GlyphCLIP.around(*assemble([text], [outline], kind, shared), shared)
        except Exception as error:
            _log.warning("Glyph Encoder uses its own tokenizer, since %s.", stock.reason_of(error))
        else:
            return _finished(clip, glyphs)
    model = CombinedModel(text, glyphs, new_shared())
    return _finished(GlyphCLIP.around(model, model.tokenizer, model.glyph), glyphs)


def load_twin(paths: Sequence[Path], options: Options, cache: bool) -> Any:
    """For the twins of the stock loaders, whose `type` is the target of `options`."""
    opened = [open_for_host(path, mmap=not flags.disable_mmap) for path in paths]
    files = [
        path if isinstance(each, str) else _narrowed(each)
        for path, each in zip(paths, opened, strict=True)
    ]
    ours = [each for each in files if not isinstance(each, Path)]
    strangers = [each for each in opened if isinstance(each, str)]
    reason = next(iter(strangers), TWO_OF_A_KIND)
    if ours and are_of_distinct_kinds(ours):
        for each in ours:
            each.check_formats(ComfyHost.obstacle)
        shared = _shared(load_twin, paths, options, cache, options.target, files)
        shared.is_twin = True
        with _refusing(files, reason):
            states = [
                stock.read_state(f) if isinstance(f, Path) else outline_of(f, as_published=False)
                for f in files
            ]
        try:
            model, tokenizer = assemble(ours, states, options.target, shared)
            return _finished(GlyphCLIP.around(model, tokenizer, shared), None)
        except Exception as error:
            is_misfit = strangers and isinstance(error, side.Unfilled)
            reason = f"{reason}, and {error}" if is_misfit else stock.reason_of(error)
    with _refusing(files, reason):
        clip = _load_stock(files, options.target, options.device_option)
    stock.explain(clip, stock.runs_on_comfyui(reason))
    return clip


@contextlib.contextmanager
def _refusing(files: Sequence[Path | EncoderWeights], reason: str) -> Iterator[None]:
    """Explains why ComfyUI cannot load what we left to it for `reason`."""
    try:
        yield
    except Exception as error:
        for file in files:
            if isinstance(file, Path):
                check_readable(file)  # torch would advise to unpickle a damaged one
            elif lacks_tokenizer(file):
                raise GlyphEncoderError(
                    f"{file.name} holds no tokenizer, and ComfyUI has none for "
                    f"{file.family.title}. Use the file that ComfyUI's workflow names, or a GGUF "
                    "file made by llama.cpp."
                ) from error
        theirs = shorten(str(error), 300)  # it may have a line for each tensor
        raise GlyphEncoderError(
            f"Glyph Encoder cannot run this, since {reason}. ComfyUI cannot either: {theirs}"
        ) from error


def _is_built_by_comfyui(target: Target) -> bool:
    """Hunyuan keeps our own tokenizers. Of a model that it lacks, ComfyUI would build another."""
    if target.name.startswith("hunyuan"):
        return False
    if target.comfy_module and not importlib.util.find_spec(target.comfy_module):
        return False
    return hasattr(comfy.sd.CLIPType, target.loader_types[0].upper())


def _shared(
    loader: Loader,
    paths: Sequence[Path],
    options: Options,
    cache: bool,
    kind: str,
    files: Sequence[Path | EncoderWeights],
) -> Shared:
    if flags.fp32_text_enc and options.precision == "balanced":
        options = replace(options, precision="exact")
    if flags.gpu_only and options.device_option == "auto":
        options = replace(options, device_option="gpu")
    store = DiskStore(cache_folder(folder_paths.get_user_directory()))
    option = options.device_option
    # `auto` follows flags such as --lowvram; asking for the GPU by name overrules them.
    gpu = management.text_encoder_device() if option == "auto" else management.get_torch_device()
    is_readable = can_read(gpu, (each for each in files if not isinstance(each, Path)))
    return Shared(
        options,
        store if cache else None,
        store.prepared_folder,
        reload=functools.partial(loader, paths),
        load_stock=functools.partial(_load_stock, files, kind, option),
        loader_device=torch.device(gpu) if option != "cpu" and is_readable else CPU,
    )


def _finished(clip: GlyphCLIP, glyphs: EncoderWeights | None) -> GlyphCLIP:
    shared = clip.shared
    if glyphs:  # even an idle one is saved
        shared.keep(GLYPH_BYT5.prefix, glyphs)
    clip.patcher.cached_patcher_init = _patcher, (shared.reload, shared.options, bool(shared.store))
    return clip


def _patcher(reload: Callable[..., Any], options: Options, cache: bool, **_: object) -> Any:
    """ComfyUI calls this for a fresh model to put on another GPU."""
    return reload(options, cache).patcher


def _load_stock(files: Sequence[Path | EncoderWeights], kind: str, device_option: str) -> Any:
    for file in files:
        if not isinstance(file, Path):
            file.check_unchanged()
    paths = [file if isinstance(file, Path) else file.stamps[0].path for file in files]
    return stock.load_stock(paths, kind, device_option)


def _narrowed(weights: EncoderWeights) -> EncoderWeights:
    """Without a flag, ComfyUI names fp16 as a default that it does not apply to Qwen either."""
    narrow = (
        flags.fp8_e4m3fn_text_enc,
        flags.fp8_e5m2_text_enc,
        flags.fp16_text_enc,
        flags.bf16_text_enc,
    )
    return weights.narrowed(management.text_encoder_dtype()) if any(narrow) else weights
