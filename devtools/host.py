"""Import a real ComfyUI into this process, without writing into its tree."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .locations import comfyui_dir


def host_flags(base_dir: Path) -> list[str]:
    """ComfyUI's flags for keeping its files in `base_dir`, on the CPU unless there is a GPU."""
    import torch

    flags = ["--base-directory", str(base_dir), "--disable-api-nodes"]
    # The database would otherwise lie in the ComfyUI tree, whatever the base directory.
    flags += ["--database-url", "sqlite:///:memory:"]
    return flags if torch.cuda.is_available() else [*flags, "--cpu"]


def import_comfyui(base_dir: Path, flags: Sequence[str] = ()) -> None:
    """Make `comfy`, `nodes` and `folder_paths` importable. ComfyUI allows this once a process."""
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sys.path.insert(0, str(comfyui_dir()))
    base_dir.mkdir(parents=True, exist_ok=True)

    # ComfyUI reads its flags from sys.argv when `cli_args` is first imported.
    own_arguments, sys.argv = sys.argv, ["main.py", *host_flags(base_dir), *flags]
    try:
        importlib.import_module("comfy.options").enable_args_parsing()
        importlib.import_module("comfy.cli_args")
    finally:
        sys.argv = own_arguments
    # As in main.py, the `utils` package comes first: importing `nodes` hides it behind comfy/utils.
    importlib.import_module("utils.extra_config")
