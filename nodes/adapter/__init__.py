"""Our engines behind a ComfyUI `CLIP`. All use of ComfyUI's internals is in this package."""
