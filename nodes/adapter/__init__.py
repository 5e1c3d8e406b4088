"""ComfyUI's CLIP on our weights. Each part imports only from those below it.

loading/     from files to a CLIP: ComfyUI builds its own modules, and we give them weights
clip.py      the CLIP that nodes get. `builtin.py` has ComfyUI's own, to generate on a GPU
ahead/       which of the queue's prompts are encoded with the running one
gathering.py how several prompts share a pass, in a batch or ahead
caching.py   the cache of what a CLIP returns. `fingerprint.py` has the model's part of its key
forward/     what computes: ComfyUI's forward, or a quicker one of ours on the same weights
devices/     the GPU, under ComfyUI's memory management
weights/     the mapped weights inside ComfyUI's modules, and the LoRAs over them
tokens/      Glyph CLIP Loader's tokenizers and rules
reporting/   the status of an encode
encoder.py   what the clones of a CLIP share, and what belongs to one call
"""
