"""What computes: ComfyUI's forward, or a quicker one of ours on the same weights."""
