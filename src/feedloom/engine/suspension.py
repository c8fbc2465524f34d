"""Suspending and reinstating a user."""

from feedloom.engine.feedback import update_feedback
from feedloom.engine.items import update_author_flags
from feedloom.engine.runtime import Runtime
from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import MAX_REPOST_DEPTH
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, update_documents
from feedloom.storage.events import move_discount_bound
from feedloom.storage.item_records import SUSPENDED
from feedloom.storage.keys import UserDigest, hash_user_id
from feedloom.storage.migration import prepare_write
from feedloom.storage.segments import select_no_rows
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
from feedloom.storage.suspension import SUSPENDED_FIELD
from feedloom.storage.users import ID_FIELD

SUSPENDED_RULE = ("suspended", "its author, or the author of the item that it reposts, is suspended")  # for `why`


def set_suspended(runtime: Runtime, user: str, is_suspended: bool) -> Steps[None]:
    """Store the user's suspension, and update the catalogue, event counts and engagements that derive from it."""
    yield OFFLOAD_TO_THREAD
    user_digest = hash_user_id(user)

    def set_field(document: VersionedHash) -> None:
        document.put(SUSPENDED_FIELD, b"1" if is_suspended else b"")
        if is_suspended:
            document.put(ID_FIELD, user.encode())

    yield from prepare_write(runtime.keys)
    yield from update_documents(runtime.keys, [user_digest], USER_DOCUMENT, set_field, select_no_rows)
    yield from _sync_author_flag(runtime, user, is_suspended)
    yield from sync_event_counts(runtime, user_digest)
    yield from update_feedback(runtime, [user_digest], {})


def sync_event_counts(runtime: Runtime, user_digest: UserDigest) -> Steps[None]:
    """Retract the counts of the user's events if they are suspended, and otherwise restore them."""
    has_moved = True

    def move_bound(document: VersionedHash) -> None:
        nonlocal has_moved
        move_discount_bound(document, round(runtime.now() * 1000))
        has_moved = document.is_changed

    while has_moved:
        yield from update_documents(runtime.keys, [user_digest], USER_DOCUMENT, move_bound)
    runtime.replica.expect_events()


def has_suspended_author(catalogue: Catalogue, row: int) -> bool:
    """Return whether the author of the item at `row`, or of one that it reposts, is suspended."""
    for _ in range(MAX_REPOST_DEPTH + 1):
        item = catalogue.items[row]
        if catalogue.is_suspended(int(item["author_key"])):
            return True
        row = int(item["original"])
        if row < 0:
            break
    return False


def _sync_author_flag(runtime: Runtime, user: str, is_suspended: bool) -> Steps[None]:
    """Copy the suspension to the catalogue. The source is read after each write, so concurrent calls converge."""
    document_key = runtime.keys.get_user_key(hash_user_id(user), USER_DOCUMENT)
    backoff = ConflictBackoff()
    while True:
        yield from update_author_flags(runtime, user, SUSPENDED, SUSPENDED if is_suspended else 0)
        (stored,) = yield [("HGET", document_key, SUSPENDED_FIELD)]
        if bool(stored) == is_suspended:
            return
        is_suspended = not is_suspended
        yield backoff.record_conflict(document_key)
