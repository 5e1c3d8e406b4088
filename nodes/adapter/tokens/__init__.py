"""Glyph CLIP Loader's tokenizers and rules."""
