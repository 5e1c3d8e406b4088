"""The three sets of rules for reading a prompt."""

from dataclasses import dataclass

from ..options import check_option


@dataclass(frozen=True)
class Rules:
    """How typed text is treated, whatever the target."""

    name: str
    literal: bool = False
    """Text is cleaned, control tokens in it stay text, and our reader finds the quotes."""
    truncates: bool = False
    """Ids beyond the maker's limits are cut."""
    follows_core: bool = False
    """ComfyUI's template, quote patterns, escapes, vocabularies and crop replace the maker's."""
    allows_own_template: bool = True
    """A prompt that begins like a template is not wrapped in another."""


_RULES = {
    rules.name: rules
    for rules in (
        Rules("standard", literal=True),
        Rules("vendor", truncates=True, allows_own_template=False),
        Rules("comfyui", follows_core=True),
    )
}
RULES = tuple(_RULES)


def get_rules(name: str) -> Rules:
    return _RULES[check_option("rules", name, RULES)]
