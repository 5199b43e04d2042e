"""Guessing the code page of a table. A spreadsheet that writes no Unicode writes its system's."""

import re

# Latin text has too few characters beyond ASCII for a statistical guess, so its letters must tell.
_ALPHABETS = {
    "cp1252": [
        "àâæçéèêëîïôœùûü",
        "äöüß",
        "áéíñóúü",
        "áâãàçéêíóôõú",
        "àèéìòù",
        "æøåäöé",
        "áðéíóúýþæö",
    ],
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1254": ["âçğıiöşü"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}
_ENOUGH_LETTERS = 4  # with fewer, a few Western names could pass for another language
_OTHER_SCRIPTS = [
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "cp949",
    "cp950",
    "gb18030",
]
_SYMBOL_IN_A_WORD = re.compile(r"[A-Za-z][£¥¯³¹¼¾¿\ufffd][A-Za-z]")


def guess(sample: bytes) -> str:
    if 5 * sum(byte > 127 for byte in sample) < len(sample):
        return _latin(sample)
    import charset_normalizer

    best = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252", *_OTHER_SCRIPTS]).best()
    return best.encoding if best else "cp1252"


def _latin(sample: bytes) -> str:
    """The first in which all the letters are one language's. Western, if that is in doubt."""
    is_not_western = _SYMBOL_IN_A_WORD.search(sample.decode("cp1252", "replace"))
    for page, alphabets in _ALPHABETS.items():
        text = sample.decode(page, "replace")
        letters = {c.lower()[0] for c in set(text) if c.isalpha() and not c.isascii()}
        fits = any(letters <= set(alphabet) for alphabet in alphabets)
        if page == "cp1252":
            if fits and not is_not_western:
                return page
        elif fits and (is_not_western or len(letters) >= _ENOUGH_LETTERS):
            return page
    return "cp1252"
