"""The impressions and engagements of a user who has many, in segments; see `storage.segmented_fields`."""

from feedloom.storage.documents import SEGMENTED_FIELD, VersionedHash
from feedloom.storage.segmented_fields import SegmentedFields
from feedloom.storage.segments import SegmentRows, make_rows, sort_by_time


class FeedbackSegments(SegmentedFields):
    """Every rule for these rows concerns one item, so the document keeps none of them."""

    table_names = field_names = (b"i", b"g")  # IMPRESSIONS_FIELD and ENGAGEMENTS_FIELD

    def present_rows(self, document: VersionedHash) -> None:
        for field, table in self.tables.items():
            document.put(field, sort_by_time(table.get_rows())[:, :2].tobytes())

    def extract_rows(self, document: VersionedHash) -> tuple[dict[bytes, SegmentRows], dict[bytes, bytes]]:
        rows = {field: make_rows(*document.get_words(field).reshape(-1, 2).T) for field in self.field_names}
        return rows, dict.fromkeys(self.field_names, b"") | {SEGMENTED_FIELD: b"0"}
