"""The encoder as a ComfyUI `CLIP`. All use of ComfyUI's internals is in this package.

Calls run one way: `clip` -> `model` -> `host` -> `patcher`.
"""
