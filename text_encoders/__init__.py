"""Prompts, weights and models. Nothing here imports ComfyUI."""
