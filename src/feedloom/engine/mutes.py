"""Muting and unmuting authors, tags, words and an account's reposts."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import pairwise

from feedloom.engine.arguments import parse_bounded_ids
from feedloom.engine.runtime import Runtime
from feedloom.errors import InputError, format_value
from feedloom.storage.migration import prepare_write
from feedloom.storage.mutes import MUTE_KINDS, Mutes, update_mutes
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
lazy from feedloom.index.words import tokenize_texts

MAX_MUTE_COUNTS = {"authors": 10_000, "tags": 1000, "words": 1000, "reposts_by": 10_000}  # for one user
MAX_WORD_LENGTH = 100


def set_mutes(runtime: Runtime, user: str, values_by_kind: Mapping[str, object], is_muted: bool) -> Steps[None]:
    """Add or remove the values of each of MUTE_KINDS."""
    changed = Mutes(
        **{kind: parse_bounded_ids(values, kind, MAX_MUTE_COUNTS[kind]) for kind, values in values_by_kind.items()}
    )
    yield OFFLOAD_TO_THREAD  # the first use of the tokenizer loads a kernel
    _check_words(changed.words)
    yield from prepare_write(runtime.keys)
    yield from update_mutes(runtime.keys, {user: partial(_add_mutes if is_muted else _remove_mutes, changed)})


def merge_mutes(added: Mutes, stored: Mutes) -> Mutes:
    """Return the union of both. Of two values that differ only in case, the stored one is kept."""
    result = Mutes()
    for kind in MUTE_KINDS:
        values = _index_values(kind, getattr(stored, kind))
        for key, value in _index_values(kind, getattr(added, kind)).items():
            values.setdefault(key, value)
        setattr(result, kind, list(values.values()))
    return result


def _add_mutes(added: Mutes, stored: Mutes) -> Mutes:
    result = merge_mutes(added, stored)
    for kind, max_count in MAX_MUTE_COUNTS.items():
        count = len(getattr(result, kind))
        if count > max_count and getattr(added, kind):
            raise InputError(f"{kind}: the user would have {count:,} mutes; the limit is {max_count:,}")
    return result


def _remove_mutes(removed: Mutes, stored: Mutes) -> Mutes:
    result = Mutes()
    for kind in MUTE_KINDS:
        removed_keys = _index_values(kind, getattr(removed, kind))
        values = _index_values(kind, getattr(stored, kind))
        setattr(result, kind, [value for key, value in values.items() if key not in removed_keys])
    return result


def _index_values(kind: str, values: Sequence[str]) -> dict[Hashable, str]:
    """Return `values` by a key that is equal for those that mute the same items."""
    if kind == "words":
        return dict(zip(_tokenize_words(values), values, strict=True))
    return {value.casefold() if kind == "tags" else value: value for value in values}


def _tokenize_words(words: Sequence[str]) -> list[bytes]:
    """Return the packed tokens of each word or phrase, which are empty if it has none."""
    if not words:
        return []
    tokens, offsets = tokenize_texts(words)
    return [tokens[start : stop - 1].tobytes() for start, stop in pairwise(offsets.tolist())]


def _check_words(words: Sequence[str]) -> None:
    for i, (word, tokens) in enumerate(zip(words, _tokenize_words(words), strict=True)):
        if len(word) > MAX_WORD_LENGTH:
            raise InputError(f"words[{i}] is longer than {MAX_WORD_LENGTH} characters")
        if not tokens:
            raise InputError(f"words[{i}] has no letter, digit or symbol: {format_value(word)}")
