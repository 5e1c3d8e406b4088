"""What a model that ComfyUI built will compute, as a key: its code and its modules' settings.

Another pack's code may read anything, so no key covers a model that runs some.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, MethodType

import comfy.sd
import comfyui_version
import psutil
import torch
from torch import Tensor, nn

from ...text_encoders.cache import keys

_COMFY = Path(comfy.sd.__file__).absolute().parent
_OURS = tuple(f"{__name__.rpartition('.nodes.')[0]}.{each}." for each in ("nodes", "text_encoders"))
# ComfyUI's code that any encoder may call, beside the files of its own classes.
_SHARED_CODE = ("text_encoders/*.py", "weight_adapter/*.py", "lora.py", "ops.py", "rmsnorm.py")
_PICTURE_CODE = "comfy.text_encoders.qwen_vl"  # which scales pictures, for every Qwen
# What these methods do shows in the modules that they leave behind.
_LOADING = {"__init__", "load_sd", "_load_from_state_dict", "reset_parameters"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = {*vars(nn.Module()), "can_assign_sd", "lowvram_patch_counter", "model_lowvram"}
_BOOKKEEPING |= {"model_loaded_weight_memory", "model_offload_buffer_memory"}  # the patcher's
_PLAIN = (bool, int, float, str, torch.dtype)
_LARGEST_TENSOR = 1 << 20  # that is hashed at each call


class ForeignCode(Exception):
    """It names what another pack has put into the model."""


def of_modules(modules: Iterable[nn.Module], *more: object) -> str:
    """`more` are other classes or functions that run."""
    described, kinds = list[object](), dict[type, None]()
    for module in modules:  # a flat list is quicker to hash. None ends each part
        own, kinds[type(module)] = vars(module), None
        described.append(type(module).__name__)
        for name in sorted(own.keys() - _BOOKKEEPING):
            if (found := _setting(own[name])) is not None:
                described += name, found
        described.append(None)
        for name in _HOOKS:
            described += map(_setting, own[name].values())
        tensors = *module._parameters.values(), *module._buffers.values()
        described += None, [*map(_weight, tensors)]
    kinds |= {each: None for each in more if isinstance(each, type)}
    return keys.digest(described, [*map(_setting, more)], _code_of(kinds))


def _setting(value: object) -> object:
    """None for what is no setting, such as a tensor that the last call has left."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [*map(_setting, value)]
    if isinstance(value, dict):
        return [(str(key), _setting(each)) for key, each in value.items()]
    if isinstance(value, functools.partial):
        return _setting((value.func, value.args, value.keywords))
    if callable(value):
        return _origin(value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("comfy."):
        names = sorted(name for name in dir(value) if not name.startswith("_"))
        return [(name, _setting(getattr(value, name))) for name in names]  # a configuration
    return None


def _weight(tensor: Tensor | None) -> str | None:
    """A mapped one is covered by its file."""
    if tensor is None or (key := vars(tensor).get("key")) is not None:
        return None if tensor is None else key
    if tensor.numel() > _LARGEST_TENSOR:
        raise ForeignCode("one of its weights")
    return keys.of_tensor(tensor)


def _code_of(kinds: Iterable[type]) -> object:
    """The files of these classes, and where each of their methods comes from just now."""
    bases = dict.fromkeys(base for each in kinds for base in each.__mro__)
    classes = [each for each in bases if each not in nn.Module.__mro__]
    names = sorted({each.__module__ for each in classes if each.__module__.startswith("comfy.")})
    methods = [
        _origin(getattr(value, "fget", None) or getattr(value, "__func__", value))
        for each in classes
        for name, value in vars(each).items()
        if name not in _LOADING and (callable(value) or isinstance(value, classmethod | property))
    ]
    functions = [
        _origin(value)
        for module in (*names, _PICTURE_CODE)
        if module.startswith("comfy.text_encoders.") or module.endswith(("_clip", "clip_model"))
        for name, value in vars(sys.modules[module]).items()
        if isinstance(value, FunctionType) and not name[0].isupper()  # not in a class's place
    ]
    return [*map(_origin, classes)], methods, functions, _files(tuple(names))


def _origin(code: object) -> object:
    """Names a function or a class by where it was written, whatever it calls itself."""
    if isinstance(code, MethodType):
        return _origin(code.__func__)
    if isinstance(code, FunctionType):
        scope, name = code.__globals__, code.__code__.co_name
        module, file = scope.get("__name__", ""), scope.get("__file__")
    else:
        kind = code if inspect.isclass(code) or inspect.isbuiltin(code) else type(code)
        module, name = kind.__module__ or "builtins", kind.__name__
        file = getattr(sys.modules.get(module), "__file__", None)
    if not _is_known(module, file):
        raise ForeignCode(name)
    inner = getattr(code, "__wrapped__", None)
    return module, name, inner and _origin(inner)


@functools.cache
def _is_known(module: str, file: str | None) -> bool:
    """Whether it is ours, ComfyUI's, Python's or an installed library's."""
    if module.startswith(_OURS) or module.partition(".")[0] in (*sys.stdlib_module_names, "torch"):
        return True
    path = Path(file or "").absolute()
    return path.is_relative_to(_COMFY) or bool({"site-packages", "dist-packages"} & {*path.parts})


def _files(modules: tuple[str, ...]) -> object:
    return comfyui_version.__version__, _digest_of_files(modules)


@functools.cache
def _digest_of_files(modules: tuple[str, ...]) -> str:
    own = (Path(sys.modules[each].__file__ or "") for each in modules)
    paths = [*own, *sorted(path for each in _SHARED_CODE for path in _COMFY.glob(each))]
    # After an update without a restart, the files are not the code that runs.
    started = psutil.Process().create_time()
    is_stale = any(path.stat().st_mtime > started for path in paths)
    return keys.digest([path.read_bytes() for path in paths], is_stale and started)
