"""Which prompts of ComfyUI's queue are encoded with the running one, into the cache."""
