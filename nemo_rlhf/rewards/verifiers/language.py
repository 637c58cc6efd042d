"""The language of a text, by py3langid, whose model is in its wheel and which draws no random numbers."""

import functools
from typing import Any

NO_LANGUAGE = "zxx"


def language_of(text: str) -> str:
    """An ISO 639-1 code, or `NO_LANGUAGE`."""
    return _identifier().classify(text)[0] if any(character.isalpha() for character in text) else NO_LANGUAGE


def known_languages() -> list[str]:
    return sorted(_identifier().labels)


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    # The longer codes are mostly close kin of a larger language, and would take its texts: Nigerian Pidgin, English's.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier
