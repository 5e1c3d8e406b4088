"""What is refused under all rules. The limits lie far above any model maker's."""

from ..errors import PromptError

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
        raise PromptError(
            f"Character {error.start + 1:,} of the {name} is a lone surrogate "
            f"(U+{ord(text[error.start]):04X}), such as half of an emoji. Delete or retype it."
        ) from None
    return text


def check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise PromptError(
            f"The {name} has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Shorten it."
        )


def check_limits(qwen_count: int, byt5_count: int) -> None:
    if qwen_count > MAX_QWEN_TOKENS:
        raise PromptError(
            f"The prompt and its template make {qwen_count:,} Qwen tokens, and the limit is "
            f"{MAX_QWEN_TOKENS:,}. Shorten the prompt."
        )
    if byt5_count > MAX_BYT5_TOKENS:
        raise PromptError(
            f"The lettering makes {byt5_count:,} ByT5 tokens, and the limit is "
            f"{MAX_BYT5_TOKENS:,}. Quote less text, or give the lettering separately."
        )


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise PromptError(
            f"The prompt makes {count:,} tokens, and the limit is {MAX_ROWS:,}. "
            "Shorten it, or use fewer or smaller images."
        )
