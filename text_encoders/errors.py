"""Errors caused by input. Each message names the cause and the next step."""


class GlyphEncoderError(Exception):
    """Base of every error caused by a prompt, an option or a file."""


class PromptError(GlyphEncoderError):
    """A prompt cannot be encoded."""


class WeightFileError(GlyphEncoderError):
    """A file is not the encoder that is needed, is damaged, or changed after it was loaded."""


class NotFinite(WeightFileError):
    """A result holds NaN or infinite values. On a GPU, that may be the GPU's fault."""


class UnusableFile(Exception):
    """A diagnosis on its way to becoming a `WeightFileError`.

    A reader knows what a file is, and at most which family it was meant to be. Only its caller
    knows which encoder is still lacking.
    """

    def __init__(self, diagnosis: str, needed: object = None) -> None:
        super().__init__(diagnosis)
        self.needed = needed


class UnsupportedFormat(UnusableFile):
    """A file that may be sound, in a format that only a later ComfyUI or another pack may read."""
