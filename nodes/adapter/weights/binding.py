"""Lets ComfyUI's own code decide which tensor of a file goes where, and copies none of them."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ....text_encoders.models.layers import refuse_loading
from ....text_encoders.weights import StoredTensor
from ..encoder import LoadedEncoder
from .mapped import MappedWeight, Reader, value_type
from .operations import Operations

_HAVE_DEFAULTS = ("logit_scale",)  # which ComfyUI sets itself


class Recording(TorchFunctionMode):
    """While ComfyUI builds and loads a model, a weight takes no memory, and a copy is only noted.

    What ComfyUI computes itself, such as rotary frequencies, keeps its values.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        logging.root.addFilter(_is_worth_logging)
        try:
            with self, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
                yield
        finally:
            logging.root.removeFilter(_is_worth_logging)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        elif func is Tensor.copy_ and (
            args[0].is_meta
            or isinstance(args[0], nn.Parameter)
            or isinstance(args[1], MappedWeight)
        ):
            self._sources[args[0]] = args[1]
            return args[0]
        return func(*args, **kwargs)

    def source_of(self, key: str, tensor: Tensor) -> StoredTensor | None:
        """What a tensor of the model stands for. None if nothing has set it."""
        source = self._sources.get(tensor, tensor)
        if isinstance(source, MappedWeight):
            return source.stored
        is_initial = source is tensor and isinstance(tensor, nn.Parameter)
        if source.is_meta or (is_initial and not key.endswith(_HAVE_DEFAULTS)):
            return None
        return StoredTensor(source.detach().contiguous(), tuple(source.shape))


def bind(
    module: nn.Module,
    prefix: str,
    source_of: Callable[[str, Tensor], StoredTensor | None],
    encoder: LoadedEncoder,
    reader: Reader,
) -> None:
    """Puts a mapped weight in the place of each parameter and buffer. `prefix` is the module's."""
    for layer in module.modules():
        layer._register_load_state_dict_pre_hook(refuse_loading)  # type: ignore[no-untyped-call]
    for key, layer, slots, name in _slots(module, prefix):
        built = slots[name]
        stored = source_of(key, built)
        dtype = value_type(built.dtype) if built.is_floating_point() else built.dtype
        shape = stored.shape if stored else built.shape
        slots[name] = MappedWeight(shape, dtype, functools.partial(_same, stored), reader, key)
        if stored is None or name in layer._non_persistent_buffers_set:
            continue
        encoder.stored[key], path = stored, key.removesuffix(".weight")
        if name == "weight" and isinstance(layer, Operations.Linear):
            encoder.matrices[path] = stored
        elif name == "weight" and isinstance(layer, Operations.MoEExperts):
            encoder.matrices |= {f"{path}.{n}": each for n, each in enumerate(layer.experts)}


def by_name(
    prefix: str, tensors: Mapping[str, StoredTensor], recording: Recording | None = None
) -> Callable[[str, Tensor], StoredTensor | None]:
    """For a model whose keys are those of `tensors`, after the prefix."""
    others = (recording or Recording()).source_of
    return lambda key, built: tensors.get(key.removeprefix(prefix)) or others(key, built)


def unset_keys(module: nn.Module) -> dict[str, bool]:
    """For each weight that a file should set, whether none has."""
    found = module.named_parameters(remove_duplicate=False)
    return {
        key: each.stored is None
        for key, each in found
        if isinstance(each, MappedWeight) and not key.endswith(_HAVE_DEFAULTS)
    }


def _slots(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, Any, str]]:
    for path, layer in module.named_modules(prefix=prefix.removesuffix(".")):
        for slots in (layer._parameters, layer._buffers):
            names = [name for name, tensor in slots.items() if tensor is not None]
            yield from ((f"{path}.{name}".lstrip("."), layer, slots, name) for name in names)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A projector brings the towers later. A weight that is still lacking when read is an error."""
    return not str(record.msg).startswith("clip missing")


def _same(stored: StoredTensor | None) -> StoredTensor | None:
    return stored
