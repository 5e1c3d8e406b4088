"""ComfyUI nodes, and the adapter to its CLIP and model management."""
