"""Comparisons of two items: their similarity for the selection strategies, and near-duplicate detection."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import find_root_row
from feedloom.index.embedding_kernels import CODE_MATRIX, Codes, compute_cosine
from feedloom.index.geo import compute_haversine_km
from feedloom.index.text_signatures import NO_SIGNATURES, TEXT_SIGNATURES, Signatures, is_near_duplicate
from feedloom.kernels.jit import inline_kernel, make_array_type
from feedloom.kernels.types import BOOL, Groups, Mask, Records
from feedloom.storage.embedding_encoding import Checksums

# The cosine distance of near-duplicates. It shrinks below `_FULL_DIMENSION`, where unrelated vectors are often close.
_MAX_DUPLICATE_DISTANCE = 0.02
_FULL_DIMENSION = 32
_MAX_DUPLICATE_KM = 0.1  # items that are further apart are distinct, as the branches of a chain are

ContentArrays = tuple[Codes, Checksums, Mask, Signatures]  # the last four fields of `ItemContent`
CONTENT_ARRAYS = types.Tuple([CODE_MATRIX, make_array_type(types.uint32), make_array_type(BOOL), TEXT_SIGNATURES])
_NO_EMBEDDINGS = np.zeros((0, 0), np.int16), np.zeros(0, np.uint32), np.zeros(0, np.bool_)
NO_CONTENT: ContentArrays = (*_NO_EMBEDDINGS, NO_SIGNATURES)


class ItemContent(NamedTuple):
    """What items are compared by. The last four arrays are by row, or empty if no item has such data."""

    items: Records
    memberships: Groups
    codes: Codes  # as the next two, an array of `EmbeddingTable`
    checksums: Checksums
    is_generated: Mask
    signatures: Signatures


def get_content_arrays(catalogue: Catalogue) -> ContentArrays:
    table = catalogue.embeddings
    if table is None:
        return (*_NO_EMBEDDINGS, catalogue.text_signatures)
    return table.codes, table.checksums, table.is_generated, catalogue.text_signatures


@inline_kernel
def _find_vector_row(content: ItemContent, row: int) -> Any:
    """Return the row that has the item's embedding, which for a repost may be its original's, or -1."""
    if len(content.checksums) == 0:
        return -1
    vector_row = row if content.checksums[row] else find_root_row(content.items, row)
    return vector_row if content.checksums[vector_row] else -1


@inline_kernel
def _find_text_row(content: ItemContent, row: int) -> Any:
    """Return the row that has the item's text signature, which for a repost may be its original's, or -1."""
    if len(content.signatures) == 0:
        return -1
    text_row = row if content.signatures[row, 0] else find_root_row(content.items, row)
    return text_row if content.signatures[text_row, 0] else -1


@inline_kernel
def _compute_jaccard_similarity(content: ItemContent, row: int, other_row: int) -> float:
    """Return the Jaccard index of two items' sets of tags and author."""
    item = content.items[row]
    other = content.items[other_row]
    common_count = int(0 <= item.author == other.author)
    for index in range(item.membership_offset, item.membership_offset + item.tag_count):
        for other_index in range(other.membership_offset, other.membership_offset + other.tag_count):
            if content.memberships[index] == content.memberships[other_index]:
                common_count += 1
    if common_count == 0:
        return 0.0
    total_count = np.int64(item.tag_count) + other.tag_count + (item.author >= 0) + (other.author >= 0)
    return float(common_count / (total_count - common_count))


@inline_kernel
def compute_similarity(content: ItemContent, row: int, other_row: int) -> float:
    """Return the cosine of two items' embeddings, or the Jaccard index of their tags and author if either has none."""
    vector_row = _find_vector_row(content, row)
    other_vector_row = _find_vector_row(content, other_row)
    if vector_row < 0 or other_vector_row < 0:
        return _compute_jaccard_similarity(content, row, other_row)
    return float(compute_cosine(content.codes[vector_row], content.codes[other_vector_row]))


@inline_kernel
def _find_distinctive_vector_row(content: ItemContent, row: int) -> Any:
    """Return `_find_vector_row`, or -1 if a model made the vector from a text too short to identify an item."""
    vector_row = _find_vector_row(content, row)
    if vector_row >= 0 and content.is_generated[vector_row] and _find_text_row(content, vector_row) < 0:
        return -1
    return vector_row


@inline_kernel
def are_near_duplicates(content: ItemContent, row: int, other_row: int) -> bool:
    """Compare two items by embedding if both have one, and otherwise by title and text."""
    vector_row = _find_distinctive_vector_row(content, row)
    other_vector_row = _find_distinctive_vector_row(content, other_row)
    if vector_row >= 0 and other_vector_row >= 0:
        max_distance = _MAX_DUPLICATE_DISTANCE * min(content.codes.shape[1] / _FULL_DIMENSION, 1.0)
        is_match = compute_cosine(content.codes[vector_row], content.codes[other_vector_row]) >= 1 - max_distance
    else:
        text_row = _find_text_row(content, row)
        other_text_row = _find_text_row(content, other_row)
        is_match = min(text_row, other_text_row) >= 0 and is_near_duplicate(
            content.signatures, text_row, other_text_row
        )
    if not is_match:
        return False
    item = content.items[row]
    other = content.items[other_row]
    return not compute_haversine_km(item.lat, item.lon, other.lat, other.lon) > _MAX_DUPLICATE_KM  # NaN if unlocated
