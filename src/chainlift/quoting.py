"""Quoting and escaping user-supplied text in messages."""

import re

# Control characters, line separators, and the bidirectional overrides that would reverse the numbers after a label.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Replace control characters by escape sequences, so that a terminal does not interpret them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def quote_label(label: object) -> str:
    """Quote an arm's label, since "none" or "1" would otherwise read as a word of the surrounding sentence."""
    return f"“{label}”"
