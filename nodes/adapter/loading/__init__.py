"""From files to a CLIP."""
