"""What is refused under all rules. The limits lie far above any model maker's."""

from ..errors import PromptError
from .notices import Notice

MAX_CHARACTERS = 100_000
MAX_QWEN_TOKENS = 8_192
MAX_BYT5_TOKENS = 4_096
# With pictures. It is Qwen3-VL's context, and above the 16 pictures of 12,544 that a node can pass.
MAX_ROWS = 262_144


def check_text(text: object, name: str) -> str:
    """Return `text` if the tokenizers can take it. `name` is what an error calls it."""
    if not isinstance(text, str):
        raise PromptError(f"The {name} must be a string, not {type(text).__name__}.")
    check_length(len(text), name)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        wording = (
            "Character {position:,} of the {name} is a lone surrogate (U+{code}), such as half of "
            "an emoji. Delete or retype it."
        )
        at, code = error.start + 1, f"{ord(text[error.start]):04X}"
        raise PromptError(Notice("surrogate", wording, position=at, name=name, code=code)) from None
    return text


def check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        text = "The {name} has {count:,} characters, and the limit is {limit:,}. Shorten it."
        raise PromptError(
            Notice("too_long", text, name=name, count=characters, limit=MAX_CHARACTERS)
        )


def check_limits(qwen_count: int, byt5_count: int) -> None:
    if qwen_count > MAX_QWEN_TOKENS:
        text = (
            "The prompt and its template make {count:,} Qwen tokens, and the limit is {limit:,}. "
            "Shorten the prompt."
        )
        raise PromptError(Notice("over_qwen", text, count=qwen_count, limit=MAX_QWEN_TOKENS))
    if byt5_count > MAX_BYT5_TOKENS:
        text = (
            "The lettering makes {count:,} ByT5 tokens, and the limit is {limit:,}. "
            "Quote less text, or give the lettering separately."
        )
        raise PromptError(Notice("over_byt5", text, count=byt5_count, limit=MAX_BYT5_TOKENS))


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise PromptError(
            f"The prompt makes {count:,} tokens, and the limit is {MAX_ROWS:,}. "
            "Shorten it, or use fewer or smaller images."
        )
