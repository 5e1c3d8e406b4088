"""The GPU, under ComfyUI's memory management."""
