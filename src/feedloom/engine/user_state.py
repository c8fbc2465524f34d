"""Queries on one user's documents, and their declared interests and attributes."""

from collections.abc import Mapping

from feedloom.engine.events import resolve_original_keys
from feedloom.engine.runtime import Runtime
from feedloom.records import Attributes
from feedloom.storage.documents import EXPOSURE_DOCUMENT, USER_DOCUMENT, read_documents
from feedloom.storage.events import get_event_pairs
from feedloom.storage.keys import hash_item_ids, hash_user_id
from feedloom.storage.migration import prepare_read, prepare_write
from feedloom.storage.segments import select_no_rows
from feedloom.storage.stamps import UNDONE
from feedloom.storage.steps import Steps, gather_steps
from feedloom.storage.users import ATTRIBUTES_FIELD, FOLLOWS_FIELD, INTERESTS_FIELD, write_json_field


def check_exposure(runtime: Runtime, user: str, item_ids: list[str], scope_name: str | None) -> Steps[list[bool]]:
    """Return whether the user's exposure filter contains each item, or the original that it reposts."""
    scope = runtime.compiled_config.get_exposure_scope(scope_name)
    keys = hash_item_ids(item_ids)
    _, (document,), root_keys = yield from gather_steps(
        prepare_read(runtime.keys),
        read_documents(runtime.keys, [hash_user_id(user)], EXPOSURE_DOCUMENT),
        resolve_original_keys(runtime.items, keys),
    )
    exposure = runtime.compiled_config.exposure
    now = runtime.now()
    # Check the item's own key too, because it may have been shown before it became a repost.
    item_flags = exposure.contains_keys(document, scope, keys, now)
    root_flags = exposure.contains_keys(document, scope, root_keys, now)
    return [has_item or has_root for has_item, has_root in zip(item_flags, root_flags, strict=True)]


def has_signals(runtime: Runtime, user: str) -> Steps[bool]:
    """Return whether the user has follows, interests, or events that are not undone."""
    (document,) = yield from read_documents(runtime.keys, [hash_user_id(user)], USER_DOCUMENT, select_no_rows)
    has_events = not (get_event_pairs(document)[:, 1] & UNDONE).all()
    return has_events or FOLLOWS_FIELD in document.fields or INTERESTS_FIELD in document.fields


def set_interests(runtime: Runtime, user: str, tags: list[str]) -> Steps[None]:
    yield from prepare_write(runtime.keys)
    yield from write_json_field(runtime.keys, INTERESTS_FIELD, {user: list(dict.fromkeys(tags))})


def write_user_attributes(runtime: Runtime, attributes_by_user: Mapping[str, Attributes]) -> Steps[None]:
    yield from prepare_write(runtime.keys)
    yield from write_json_field(runtime.keys, ATTRIBUTES_FIELD, attributes_by_user)
