"""Each kind of encoder as one record. Recognition, the models and the stand-ins all read these."""

from dataclasses import dataclass, field, replace

from .architectures import HEAD_SIZE, QWEN25_TOWER, Architecture, decoder, qwen3_tower, t5


@dataclass(frozen=True)
class Sliding:
    """Blocks whose rows see only the last keys, and turn them with a base of their own."""

    windows: tuple[int, ...]  # for each block in turn, how many keys it sees, or 0 for all
    base: float


@dataclass(frozen=True)
class Rope:
    head_size: int
    base: float
    sections: tuple[int, ...]  # how many frequencies follow time, height and width
    interleaved: bool = False  # whether the three take turns, or come one after the other
    scale: float = 1.0  # divides the frequencies
    sliding: Sliding | None = None


@dataclass(frozen=True)
class Family:
    name: str  # part of cache keys
    title: str
    links: tuple[str, ...] = field(repr=False)  # to its published files, the one to advise first
    file_pattern: str = field(repr=False)  # what its files tend to be called. Only ever a hint
    comfy_name: str  # the built-in encoder's attribute, to which LoRAs map
    token_key: str  # and its key in what `tokenize` returns
    architecture: Architecture = field(repr=False, compare=False)
    epsilon: float = 1e-6
    rope: Rope | None = None  # of a decoder
    tower: Architecture | None = field(default=None, repr=False, compare=False)
    token_pixels: int = 0  # the side of the square of a picture that the tower makes one token of
    comfy_tower_prefix: str = ""  # ComfyUI tells the Qwen3-VLs apart by what precedes "visual."

    @property
    def is_decoder(self) -> bool:
        """Or else it is a T5."""
        return self.rope is not None

    @property
    def has_target(self) -> bool:
        """Whether Glyph CLIP Loader and the library read it, at a size that is published."""
        return any(self.name == each.name for each in FAMILIES)

    @property
    def link(self) -> str:
        return self.links[0]

    @property
    def prefix(self) -> str:
        """What ComfyUI puts before the keys."""
        return f"{self.comfy_name}.transformer."


@dataclass(frozen=True)
class Taps:
    """The hidden states that are read from a decoder, and joined end to end."""

    blocks: tuple[int, ...]  # each is "after this many blocks", in rising order
    normed: bool = False  # whether the final norm follows the last


def _links(repository: str, *names: str, folder: str = "text_encoders") -> tuple[str, ...]:
    start = f"https://huggingface.co/{repository}/resolve/main/{folder}"
    return tuple(f"{start}/{name}.safetensors" for name in names)


_SPLIT = "split_files/text_encoders"
_GGUF = "https://huggingface.co/unsloth/Qwen2.5-VL-7B-Instruct-GGUF/resolve/main"
_HUNYUAN = "Comfy-Org/HunyuanImage_2.1_ComfyUI"

QWEN25_VL = Family(
    name="qwen",
    title="Qwen2.5-VL-7B",
    links=(
        *_links(_HUNYUAN, "qwen_2.5_vl_7b", folder=_SPLIT),
        f"{_GGUF}/Qwen2.5-VL-7B-Instruct-Q4_K_M.gguf",
        *_links("Comfy-Org/Qwen-Image_ComfyUI", "qwen_2.5_vl_7b_fp8_scaled", folder=_SPLIT),
    ),
    file_pattern=r"(?i)qwen.?2.?5.?vl.?7b",
    comfy_name="qwen25_7b",
    token_key="qwen25_7b",
    architecture=decoder(
        "qwen2.5",
        width=3584,
        blocks=28,
        heads=28,
        key_heads=4,
        feed_forward=18944,
        vocabulary=152064,
    ),
    rope=Rope(HEAD_SIZE, base=1e6, sections=(16, 24, 24)),
    tower=QWEN25_TOWER,
    token_pixels=28,
)
QWEN3_4B = Family(
    name="qwen3_4b",
    title="Qwen3-4B",
    links=_links("Comfy-Org/z_image_turbo", "qwen_3_4b", "qwen_3_4b_fp8_mixed", folder=_SPLIT),
    file_pattern=r"(?i)qwen.?3.?4b",
    comfy_name="qwen3_4b",
    token_key="qwen3_4b",
    architecture=decoder("qwen3", width=2560, blocks=36, heads=32, key_heads=8, feed_forward=9728),
    rope=Rope(HEAD_SIZE, base=1e6, sections=(64, 0, 0)),
)
QWEN3_8B = replace(
    QWEN3_4B,
    name="qwen3_8b",
    title="Qwen3-8B",
    links=_links("Comfy-Org/flux2-klein-9B", "qwen_3_8b_fp8mixed", folder=_SPLIT),
    file_pattern=r"(?i)qwen.?3.?8b",
    comfy_name="qwen3_8b",
    token_key="qwen3_8b",
    architecture=decoder("qwen3", width=4096, blocks=36, heads=32, key_heads=8, feed_forward=12288),
)
QWEN3VL_4B = Family(
    name="qwen3vl_4b",
    title="Qwen3-VL-4B",
    links=_links("Comfy-Org/Krea-2", "qwen3vl_4b_fp8_scaled")
    + _links("Comfy-Org/Mage-Flow", "qwen3vl_4b_bf16")
    + _links("Comfy-Org/Fibo-2.0", "qwen3vl_4b_int8_convrot"),
    file_pattern=r"(?i)qwen.?3.?vl.?4b",
    comfy_name="qwen3vl_4b",
    token_key="qwen3vl_4b",
    architecture=QWEN3_4B.architecture,
    rope=Rope(HEAD_SIZE, base=5e6, sections=(24, 20, 20), interleaved=True),
    tower=qwen3_tower(width=1024, blocks=24, feed_forward=4096, deepstack=(5, 11, 17)),
    token_pixels=32,
    comfy_tower_prefix="model.",
)
QWEN3VL_8B = replace(
    QWEN3VL_4B,
    name="qwen3vl_8b",
    title="Qwen3-VL-8B",
    links=_links("Comfy-Org/Qwen-Image-2.1", "qwen3vl_8b_int8_convrot", "qwen3vl_8b_bf16")
    + _links("Comfy-Org/Qwen3-VL", "qwen3vl_8b_fp8_scaled"),
    file_pattern=r"(?i)qwen.?3.?vl.?8b",
    comfy_name="qwen3vl_8b",
    token_key="qwen3vl_8b",
    architecture=QWEN3_8B.architecture,
    tower=qwen3_tower(width=1152, blocks=27, feed_forward=4304, deepstack=(8, 16, 24)),
)
# MiniMax H3's files hold the first 50 of its 64 blocks.
QWEN3VL_32B = replace(
    QWEN3VL_8B,
    name="qwen3vl_32b",
    title="Qwen3-VL-32B",
    links=_links(
        "Comfy-Org/MiniMax-H3",
        "qwen3vl_32b_minimax_h3_nvfp4_awq",
        "qwen3vl_32b_minimax_h3_int8_convrot",
    ),
    file_pattern=r"(?i)qwen.?3.?vl.?32b",
    comfy_name="qwen3vl_32b",
    token_key="qwen3vl_32b",
    comfy_tower_prefix="",
    architecture=decoder(
        "qwen3",
        width=5120,
        blocks=50,
        heads=64,
        key_heads=8,
        feed_forward=25600,
        has_final_norm=False,
    ),
)
GLYPH_BYT5 = Family(
    name="byt5",
    title="Glyph-ByT5",
    links=_links(_HUNYUAN, "byt5_small_glyphxl_fp16", folder=_SPLIT),
    file_pattern=r"(?i)byt5",
    comfy_name="byt5_small",
    token_key="byt5",
    architecture=t5(width=1472, blocks=12, heads=6, feed_forward=3584, vocabulary=1510),
)


def _without_target(name: str, title: str, built: Architecture, rope: Rope | None = None) -> Family:
    """One that only runs inside ComfyUI's classes, which know its size and its settings."""
    return Family(name, title, (), "", name, name, built, rope=rope)


T5 = _without_target(
    "t5xxl", "T5", t5(width=4096, blocks=24, heads=64, feed_forward=10240, vocabulary=32128)
)
UMT5 = _without_target(
    "umt5xxl",
    "UMT5",
    t5(
        width=4096,
        blocks=24,
        heads=64,
        feed_forward=10240,
        vocabulary=256384,
        has_bias_in_each_block=True,
    ),
)
GEMMA2 = _without_target(
    "gemma2_2b",
    "Gemma 2",
    decoder(
        "gemma2", width=2304, blocks=26, heads=8, key_heads=4, feed_forward=9216, vocabulary=256000
    ),
    Rope(256, 1e4, (128,)),
)
GEMMA3 = _without_target(
    "gemma3_12b",
    "Gemma 3",
    decoder(
        "gemma3",
        width=3840,
        blocks=48,
        heads=16,
        key_heads=8,
        feed_forward=15360,
        vocabulary=262208,
    ),
    Rope(256, 1e6, (128,), scale=8, sliding=Sliding((*[1024] * 5, 0), 1e4)),
)
LLAMA = _without_target(
    "llama",
    "Llama or Mistral",
    decoder(
        "llama", width=4096, blocks=32, heads=32, key_heads=8, feed_forward=14336, vocabulary=128320
    ),
    Rope(HEAD_SIZE, 5e5, (64,)),
)

QWEN3_FAMILIES = (QWEN3_4B, QWEN3_8B, QWEN3VL_4B, QWEN3VL_8B, QWEN3VL_32B)
FAMILIES = (QWEN25_VL, *QWEN3_FAMILIES, GLYPH_BYT5)
