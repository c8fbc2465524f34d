"""Map the columns of an input to the fields of a record."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedloom.errors import InputError, suggest_name
from feedloom.ingest.options import DEFAULT_TAG_SEPARATOR, Reading

# Each field's column aliases, in priority groups separated by semicolons. An alias may have the suffix "id".
_USER = "user uid; customer visitor member reader viewer person client account username actor"
_ITEM = "item; product movie post article video song track book venue place content question sku asin isbn stockcode"
_AUTHOR = "author; creator owner seller publisher artist channel"
_TIME = "time timestamp; ts datetime eventtime eventtimestamp unixtime epoch occurredat createdat; date created"

FIELD_ALIASES = {
    "events": {
        "user": f"{_USER}; reviewer",
        "item": f"{_ITEM}; parentasin business",
        "type": "type eventtype; eventname action actiontype interaction interactiontype behavior behaviour; event;"
        "feedbacktype behaviortype behaviourtype activitytype eventaction",
        "time": f"{_TIME} eventdate; unixreviewtime unixtimestamp; reviewdate reviewtime",
        "value": "value; eventvalue",
        "rating": "rating; overall; stars; ratings; starrating; userrating; bookrating; reviewrating; reviewscore",
    },
    "items": {
        "item": f"{_ITEM} id; parentasin business",
        "author": f"{_AUTHOR}; user; vendor",
        "created": "created createdat; creationdate createddate published publishedat postedat; time timestamp date;"
        "creationtimestamp",
        "lat": "lat latitude",
        "lon": "lon lng longitude; long",
        "tags": "tags; tag genres hashtags; genre categories category topics keywords; labels",
        "quality": "quality; qualityscore",
        "title": "title; name headline itemname productname; movietitle producttitle itemtitle",
        "text": "text; description; body; productdescription; itemdescription; bodyhtml; summary; abstract; overview",
        "embedding": "embedding; embeddings",
        "expires": "expires expiresat; expiry expirydate expiration validuntil",
        "original": "original; repostof originalitem",
    },
    "follows": {
        "user": f"follower; {_USER} subscriber; source from",
        "author": f"followee followed following; {_AUTHOR} friend; target to",
        "time": f"{_TIME} followedat since",
    },
    "baskets": {
        "basket": "basket; order cart transaction invoice invoiceno ordernumber receipt; session",
        "item": _ITEM,
        "time": f"{_TIME} orderdate orderedat invoicedate",
    },
}
REQUIRED_FIELDS = {
    "events": ("user", "item"),
    "items": ("item",),
    "follows": ("user", "author"),
    "baskets": ("basket", "item"),
}
_FIELDS_WITHOUT_ID_SUFFIX = (
    "value",
    "rating",
    "type",
    "time",
    "created",
    "title",
    "text",
    "embedding",
)  # `event_id` is not an event's type
_RECBOLE_TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?\s*$")
_SHOPIFY_ID_COLUMNS = {"handle", "urlhandle"}
_SHOPIFY_OTHER_COLUMNS = {"vendor", "option1value", "variantsku"}


class HeaderScore(NamedTuple):
    """How well a row would serve as the header."""

    has_required_fields: bool
    field_count: int


@dataclass(frozen=True)
class ColumnMapping:
    """Column indices by field and by attribute name, and the names of the unmapped columns."""

    fields: dict[str, int]
    attributes: dict[str, int]
    unused_names: list[str]


def validate_column_options(options: Reading) -> None:
    """Raise `InputError` if `options.columns` names an unknown field."""
    valid_names = {
        name for kind, fields in FIELD_ALIASES.items() for field in fields for name in (field, f"{kind}.{field}")
    }
    for name in options.columns:
        if name not in valid_names:
            raise InputError(f"--column names the unknown field {name!r}; {suggest_name(name, valid_names)}")


def score_header(header: Sequence[str], kind: str, options: Reading) -> HeaderScore:
    """Count the fields of `kind` that the cells of `header` name."""
    fields = {field for field in FIELD_ALIASES[kind] if _find_candidates(header, kind, field, options)}
    return HeaderScore(has_required_fields=fields.issuperset(REQUIRED_FIELDS[kind]), field_count=len(fields))


def map_columns(
    source_name: str, header: Sequence[str], kind: str, options: Reading, excluded_indices: Collection[int]
) -> ColumnMapping:
    """Return the column of each field and attribute. Raise `InputError` if one is missing or ambiguous.

    The columns at `excluded_indices` are mapped only if `options` names them.
    """
    fields: dict[str, int] = {}
    for field in FIELD_ALIASES[kind]:
        indices = _find_candidates(header, kind, field, options, excluded_indices)
        flag = f"--column {kind}.{field}=NAME"
        if len(indices) > 1:
            names = " and ".join(repr(header[index]) for index in indices)
            has_duplicates = len({header[index].strip() for index in indices}) < len(indices)
            advice = "rename or delete one" if has_duplicates else f"choose one with {flag}"
            raise InputError(f"{source_name}: {names} could each be the {field} column; {advice}")
        if indices:
            fields[field] = indices[0]
        elif requested_name := options.columns.get(f"{kind}.{field}"):
            raise InputError(f"{source_name} has no column {requested_name!r}; {suggest_name(requested_name, header)}")
        elif field in REQUIRED_FIELDS[kind]:
            names = ", ".join(repr(name[:40]) for name in header[:30])
            raise InputError(
                f"{source_name}: no {field} column among {names}; if that row is data, name every column with "
                f"--header {kind}=NAME,NAME,...; if it is the header, pass {flag}"
            )
    attributes: dict[str, int] = {}
    if kind == "items":
        for name in options.attributes:
            indices = find_columns(header, name)
            if not indices:
                raise InputError(f"{source_name} has no attribute column {name!r}; {suggest_name(name, header)}")
            attributes[name] = indices[0]
    used_indices = {*fields.values(), *attributes.values()}
    unused_names = [name for index, name in enumerate(header) if name.strip() and index not in used_indices]
    return ColumnMapping(fields=fields, attributes=attributes, unused_names=unused_names)


def find_columns(header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns called `name`: exact matches, or else matches after normalisation."""
    exact_matches = [index for index, cell in enumerate(header) if cell.strip() == name]
    return exact_matches or [i for i, cell in enumerate(header) if _normalise_name(cell) == _normalise_name(name) != ""]


def get_tag_separator(header: Sequence[str], index: int, options: Reading) -> str:
    """Return the separator of the list column `header[index]`: the option if it was changed, or else the format's."""
    if options.tag_separator != DEFAULT_TAG_SEPARATOR:
        return options.tag_separator
    if header[index].strip().endswith(":token_seq"):
        return " "
    if _is_shopify_export(header) and _normalise_name(header[index]) == "tags":
        return ","
    return DEFAULT_TAG_SEPARATOR


def _find_candidates(
    header: Sequence[str], kind: str, field: str, options: Reading, excluded_indices: Collection[int] = ()
) -> list[int]:
    """Return the indices of the columns that `options` maps to `field`, or else of its highest-priority aliases."""
    requested_name = options.columns.get(f"{kind}.{field}")
    if requested_name is not None:
        return find_columns(header, requested_name) if requested_name else []
    requested_name = options.columns.get(field)
    if requested_name == "":
        return []
    if requested_name and (indices := find_columns(header, requested_name)):
        return indices
    keys = (key for other in FIELD_ALIASES[kind] for key in (other, f"{kind}.{other}") if options.columns.get(key))
    unavailable = {index for key in keys for index in find_columns(header, options.columns[key])}
    unavailable.update(excluded_indices)
    suffixes = ("",) if field in _FIELDS_WITHOUT_ID_SUFFIX else ("", "id")
    alias_groups = [group.split() for group in FIELD_ALIASES[kind][field].split(";")]
    if field == "item" and _is_shopify_export(header):
        alias_groups.append(list(_SHOPIFY_ID_COLUMNS))
    names = [_normalise_name(name) for name in header]
    for group in alias_groups:
        aliases = {alias + suffix for alias in group for suffix in suffixes}
        if indices := [index for index, name in enumerate(names) if name in aliases and index not in unavailable]:
            return indices
    return []


def _is_shopify_export(header: Sequence[str]) -> bool:
    names = set(map(_normalise_name, header))
    return bool(names & _SHOPIFY_ID_COLUMNS and names & _SHOPIFY_OTHER_COLUMNS)


def _normalise_name(name: str) -> str:
    """Return `name` without letter case, punctuation or a RecBole type suffix."""
    return "".join(filter(str.isalnum, _RECBOLE_TYPE_SUFFIX.sub("", name).casefold()))
