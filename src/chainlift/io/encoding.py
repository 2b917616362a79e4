"""The character encoding of delimited text."""

import codecs
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from chainlift.errors import DataError, warn_about_data

UTF8, ASSUMED_ENCODING = "utf-8", "cp1252"
_OTHER_SCRIPT = re.compile(rb"([\xa1-\xfe])(?!\1{3})[\xa1-\xfe]{3}")  # no Western word has four accents in a row
_WORD = re.compile(r"(?:\w|[^\x00-\x7f])+")
_REMEDY = "Pass --encoding with its name, or save it as CSV in UTF-8."


def detect_encoding(data: bytes | bytearray, declared: str | None, is_complete: bool = True) -> str:
    """Return UTF-8 if `data` is valid in it, so that one job can read UTF-8 files beside files in `declared`.

    Unless `is_complete`, `data` may end inside a character.
    """
    if declared and b"\0" in data:
        has_bom = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return "utf-16" if has_bom and "32" not in declared else declared
    with suppress(pa.ArrowInvalid):  # charset-normalizer would read "€1,200.50" in UTF-8 as Windows-1252
        if not data.isascii():
            pa.array([data if is_complete else data.rstrip(bytes(range(128, 256)))], pa.binary()).cast(pa.string())
        return UTF8
    if declared and codecs.lookup(declared).name.startswith(UTF8):
        raise DataError(f"It is not valid {declared}. Pass --encoding with another name, such as cp1252.")
    if declared:
        return declared
    # The default threshold is for prose, and rejects a column of currency signs as noise.
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_16", ASSUMED_ENCODING], threshold=1.0).best()
    if match is None:
        raise DataError(f"It is not text in UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
    if match.encoding == ASSUMED_ENCODING:  # which accepts almost any bytes
        text = data.decode(errors="replace")
        if len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd"):
            context = text[max(text.index("\ufffd") - 30, 0) :][:40]
            raise DataError(f"It is in UTF-8, but for some broken characters, as in {context!r}. Correct those cells.")
        if _OTHER_SCRIPT.search(data):
            raise DataError(f"It seems to be in a legacy encoding such as GBK or Windows-1251. {_REMEDY}")
    return match.encoding


def warn_assumed_encoding(path: Path, text: str) -> None:
    """Quote up to five non-ASCII words of `text`, from which a user can tell whether it was decoded correctly."""
    words = []
    for match in islice(re.finditer(r"[^\x00-\x7f]+", text), 200):
        context = _WORD.finditer(text, max(match.start() - 20, 0), match.start() + 20)
        words.append(next(word[0] for word in context if word.end() > match.start()))
    sample = ", ".join(map(repr, list(dict.fromkeys(words))[:5]))
    warn_about_data(
        f"{path.name} is not UTF-8, and was read as Windows-1252, which gives {sample}. If that is wrong, pass "
        "--encoding, such as cp1250 (Central European) or cp1254 (Turkish)."
    )
