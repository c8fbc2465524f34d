"""The migration step that converts format 1's event counts to summaries."""

from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, get_outbox, scan_documents, update_documents
from feedloom.storage.events import OUTBOX_NUMBER_FIELD, recount_events
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.steps import Script, Steps

_FIRST_OUTBOX_NUMBER = 1 << 40  # exceeds every entry number of format 1
_RESTART_LOG = Script("restart_log")


def rewrite_outboxes(keys: Keyspace) -> Steps[None]:
    """Replace format 1's counter deltas with the summaries of all stored events.

    Format 2 does not read a format 1 generation's counts, so the outboxes hold all counts until the next build.
    A document whose last outbox entry is at least `_FIRST_OUTBOX_NUMBER` has been converted.
    """

    def is_unconverted(document: VersionedHash) -> bool:
        return int(document.fields.get(OUTBOX_NUMBER_FIELD, 0)) < _FIRST_OUTBOX_NUMBER

    def convert_document(document: VersionedHash) -> None:
        if is_unconverted(document):
            recount_events(document)
            if document.deltas:  # a commit needs a changed field
                document.put(OUTBOX_NUMBER_FIELD, b"%d" % _FIRST_OUTBOX_NUMBER)

    def convert_batch(batch: list[VersionedHash]) -> Steps[None]:
        users = [document.user_digest for document in batch if is_unconverted(document)]
        return update_documents(keys, users, USER_DOCUMENT, convert_document)

    for partition in range(PARTITION_COUNT):
        outbox = get_outbox(keys, partition)
        yield [_RESTART_LOG([outbox.stream, outbox.head], [_FIRST_OUTBOX_NUMBER])]
        yield from scan_documents(keys, partition, convert_batch)
