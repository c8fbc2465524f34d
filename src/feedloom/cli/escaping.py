"""Escapes untrusted text for a terminal. It is separate from `terminal` so that error output does not need rich."""

import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str, *, keep_newlines: bool = False) -> str:
    """Return `text` with control and bidirectional formatting characters replaced by backslash escapes."""

    def escape_match(match: re.Match[str]) -> str:
        character = match[0]
        if keep_newlines and character == "\n":
            return character
        return ascii(character)[1:-1]

    return _CONTROL_CHARACTERS.sub(escape_match, text)
