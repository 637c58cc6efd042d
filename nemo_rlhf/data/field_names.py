"""Gives a row's fields our names: by `data.columns`, and whatever their letter case or synonym."""

from typing import Any

from nemo_rlhf.data.faults import BadRow, brief
from nemo_rlhf.data.shapes import CASELESS_FIELDS, KNOWN_FIELDS, SYNONYMS, Fields


class FieldNames:
    def __init__(self, columns: dict[str, str]) -> None:
        self._wanted = {ours: theirs.strip().lower() for ours, theirs in columns.items()}
        self._renamings: dict[tuple[str, ...], dict[str, str]] = {}
        self.never_found = set(self._wanted.values())
        self.known = KNOWN_FIELDS | self.never_found

    def applied_to(self, value: Any) -> Fields:
        if not isinstance(value, dict):
            raise BadRow(f"a row must be a JSON object, and this is {brief(value)}.")
        if (keys := tuple(value)) not in self._renamings:
            self._renamings[keys] = self._renaming(keys)
        return {ours: value[key] for ours, key in self._renamings[keys].items()}

    def _renaming(self, keys: tuple[str, ...]) -> dict[str, str]:
        """By each name, the key that holds its value."""
        by_plain_name = {key.strip().lower(): key for key in keys}
        mapped = {ours: by_plain_name[theirs] for ours, theirs in self._wanted.items() if theirs in by_plain_name}
        self.never_found -= by_plain_name.keys()
        renaming: dict[str, str] = {}
        for key in (key for key in keys if key not in mapped.values()):
            plain = key.strip().lower()
            ours = SYNONYMS.get(plain, plain) if plain in CASELESS_FIELDS else key
            renaming[key if ours in keys or ours in renaming else ours] = key
        if "prompt" in mapped:  # these would be preferred to it
            renaming = {ours: key for ours, key in renaming.items() if ours not in ("messages", "conversations")}
        return renaming | mapped
