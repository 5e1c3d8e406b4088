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
from torch import nn

from ....text_encoders.cache.location import cache_folder
from ....text_encoders.cache.results import ResultCache
from ....text_encoders.cache.store import DiskStore
from ....text_encoders.combined import fitted, open_pair
from ....text_encoders.families import GLYPH_BYT5
from ....text_encoders.options import Options
from ....text_encoders.prompt import Target, get_target
from ....text_encoders.weights import EncoderFile, EncoderWeights, open_for_host
from ....text_encoders.weights.loading import is_mappable
from .. import builtin
from ..clip import GlyphCLIP
from ..devices.gpu import can_read
from ..devices.host import ComfyHost
from ..encoder import LoadedEncoder, NotUnderstood
from ..forward.combined import CombinedModel
from ..forward.comfyui import RunnerReader
from ..weights.aliases import add_aliases
from .advice import wrong_choice
from .assembly import FAILURES, Misfit, assemble_files, assemble_target, bind_files, narrow_type

_log = logging.getLogger(__name__)

Loader = Callable[[Sequence[Path], Options, bool], Any]


def load_target(paths: Sequence[Path], options: Options, cache: bool) -> GlyphCLIP:
    """For Glyph CLIP Loader."""
    target = get_target(options.target)
    text, glyphs = open_pair(paths, options, ComfyHost, not flags.disable_mmap)
    fitted(target.taps, text)
    text, kind = _narrowed(text), next(iter(target.loader_types), "")

    def new_encoder() -> LoadedEncoder:
        encoder = _new_encoder(load_target, paths, options, cache, kind, [EncoderFile.of(text)])
        encoder.has_rules = True
        return encoder

    if _is_built_by_comfyui(target):
        encoder = new_encoder()
        try:
            return _clip(encoder, *assemble_target(encoder, text, kind), glyphs)
        except (NotUnderstood, Misfit) as reason:
            _log.warning("Glyph Encoder uses its own tokenizer, since %s.", reason)
    model = CombinedModel(text, glyphs, new_encoder())
    return _clip(model.glyph, model, model.tokenizer, glyphs)


def load_type(paths: Sequence[Path], options: Options, cache: bool) -> Any:
    """For Load CLIP (Glyph) and its like, whose `type` is the target of `options`."""
    files, kind = list(map(_opened, paths)), options.target
    encoder = _new_encoder(load_type, paths, options, cache, kind, files)
    try:
        with _advising(encoder):
            return _clip(encoder, *assemble_files(encoder))
    except NotUnderstood as error:
        reason = str(error)
    try:
        clip = encoder.load_builtin()
    except FAILURES as error:
        raise wrong_choice(files, kind, shorten(str(error), 200)) from error
    builtin.explain(clip, builtin.runs_on_comfyui(reason))
    return clip


def check_choice(paths: Sequence[Path], kind: str) -> None:
    """Raises what `load_type` would, as far as that can be told without reading the weights."""
    if all(map(is_mappable, paths)):
        options, files = Options(kind, "comfyui", "balanced", "cpu"), list(map(_opened, paths))
        encoder = _new_encoder(load_type, paths, options, False, kind, files)
        with contextlib.suppress(NotUnderstood), _advising(encoder):
            bind_files(encoder, RunnerReader(encoder))


@contextlib.contextmanager
def _advising(encoder: LoadedEncoder) -> Iterator[None]:
    """Lets `NotUnderstood` pass only if ComfyUI's own loader may succeed."""
    files, kind = encoder.files, encoder.options.target
    try:
        yield
    except (Misfit, NotUnderstood) as error:
        for file in files:
            file.check_tokenizer()
        if isinstance(error, Misfit):
            raise wrong_choice(files, kind) from error.__cause__
        if not all(file.is_native for file in files):
            raise wrong_choice(files, kind, str(error)) from error
        raise


def _opened(path: Path) -> EncoderFile:
    file = open_for_host(path, mmap=not flags.disable_mmap)
    if file.known is None:
        return file
    file.known.check_formats(ComfyHost.obstacle)
    return replace(file, known=_narrowed(file.known))


def _narrowed(weights: EncoderWeights) -> EncoderWeights:
    return weights.narrowed(dtype) if (dtype := narrow_type()) else weights


def _is_built_by_comfyui(target: Target) -> bool:
    """Hunyuan keeps our own tokenizers. Of a model that it lacks, ComfyUI would build another."""
    if target.name.startswith("hunyuan"):
        return False
    if target.comfy_module and not importlib.util.find_spec(target.comfy_module):
        return False
    return hasattr(comfy.sd.CLIPType, target.loader_types[0].upper())


def _new_encoder(
    loader: Loader,
    paths: Sequence[Path],
    options: Options,
    cache: bool,
    kind: str,
    files: Sequence[EncoderFile],
) -> LoadedEncoder:
    if flags.fp32_text_enc and options.precision == "balanced":
        options = replace(options, precision="exact")
    if flags.gpu_only and options.device_option == "auto":
        options = replace(options, device_option="gpu")
    store = DiskStore(cache_folder(folder_paths.get_user_directory()))
    return LoadedEncoder(
        files,
        options,
        ResultCache(store) if cache else None,
        store.prepared_folder,
        reload=functools.partial(loader, paths),
        load_builtin=functools.partial(builtin.load, files, kind, options.device_option),
    )


def _clip(
    encoder: LoadedEncoder, model: nn.Module, tokenizer: Any, glyphs: EncoderWeights | None = None
) -> GlyphCLIP:
    if glyphs:  # even an idle one is saved
        encoder.keep(GLYPH_BYT5.prefix, glyphs)
    option = encoder.options.device_option
    # `auto` follows flags such as --lowvram; asking for the GPU by name overrules them.
    gpu = management.text_encoder_device() if option == "auto" else management.get_torch_device()
    if option != "cpu" and can_read(gpu, encoder.stored.values()):
        encoder.loader_device = torch.device(gpu)
    add_aliases(model, encoder)
    clip = GlyphCLIP.around(model, tokenizer, encoder)
    again = encoder.reload, encoder.options, bool(encoder.cache)
    clip.patcher.cached_patcher_init = _patcher, again
    return clip


def _patcher(reload: Callable[..., Any], options: Options, cache: bool, **_: object) -> Any:
    """ComfyUI calls this for a fresh model to put on another GPU."""
    return reload(options, cache).patcher
