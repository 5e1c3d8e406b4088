"""Errors caused by input. Each message names the cause and the next step."""


class GlyphEncoderError(Exception):
    """Base of every error caused by a prompt, an option or a file."""


class PromptError(GlyphEncoderError):
    """A prompt cannot be encoded."""


class WeightFileError(GlyphEncoderError):
    """A file is not the encoder that is needed, is damaged, or changed after it was loaded."""
