r"""The backslash escapes of MySQL's `SELECT ... INTO OUTFILE`: `\"` is a quote, and a value of `\N` is null."""

import re

NULL = "\\N"


def uses_backslash_escapes(text: bytes, delimiter: str) -> bool:
    """Return whether `text` has an escaped quote or a null, and no backslash or quote that contradicts the dialect."""
    if b"\\" not in text:
        return False
    boundary = rb"\r\n" + re.escape(delimiter.encode())
    text = text.replace(b"\\\\", b"_")
    has_escapes = re.search(rb'\\"[^"%s]' % boundary, text) or _compile_null(delimiter).search(text)
    has_literal_backslash = re.search(rb'\\(?![0"%s])' % boundary, remove_nulls(text, delimiter))
    has_doubled_quote = re.search(rb'""(?<=[^"\\%s]"")' % boundary, text)
    return bool(has_escapes and not has_literal_backslash and not has_doubled_quote)


def remove_nulls(text: bytes | bytearray, delimiter: str) -> bytes:
    r"""Empty each null value, which a parser that handles escapes would read as the letter N."""
    return _compile_null(delimiter).sub(b"", text)


def _compile_null(delimiter: str) -> re.Pattern[bytes]:
    content = rb'[^"\r\n%s]' % re.escape(delimiter.encode())
    return re.compile(rb"\\N(?<!%s\\N)(?!%s)" % (content, content))
