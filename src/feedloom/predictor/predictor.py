"""Item similarities and predictions on Redis, with the methods of the Ruby gem `predictor`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from feedloom.config.predictors import MatrixSettings, PredictorSettings
from feedloom.errors import ConfigError, InputError, StorageError, format_value, suggest_name
from feedloom.predictor import queries, set_store
from feedloom.predictor.arguments import (
    Pagination,
    SetBoost,
    group_pairs_by_item,
    parse_distinct_ids,
    parse_variadic_ids,
)
from feedloom.predictor.id_store import ItemIdStore, StaleDataError
from feedloom.predictor.keyspace import PredictorKeyspace
from feedloom.records import Id, parse_id
from feedloom.storage.executor import RedisExecutor
lazy from feedloom.predictor.pair_score import score_pair  # these two load the build kernels, which readers do not need
lazy from feedloom.predictor.update import SimilarityUpdater

Ids = Id | Iterable[Id]
PrefixSegment = Id | Callable[[], Id]

MAX_ATTEMPTS = 4
MAX_CACHED_TENANTS = 64


class Predictor:
    """Stores weighted matrices of sets and items, and each item's `limit` most similar items.

    `redis` is a URL, a redis-py client, or a `RedisExecutor` to share. `prefix` separates applications or tenants: a
    string, a callable that is evaluated once per method call, or a sequence of these.

    Calls raise StorageError if Redis has a memory limit and an `allkeys-*` `maxmemory-policy`, which can evict the
    stored sets. `allow_eviction=True` accepts that loss. A shared executor keeps its own setting.

    An instance is thread-safe and fork-safe.
    Rankings are by descending score, then by descending id.
    """

    def __init__(
        self,
        redis: Any,
        name: str = "default",
        *,
        matrices: Mapping[str, MatrixSettings],
        limit: int | None = 128,
        prefix: PrefixSegment | Sequence[PrefixSegment] | None = None,
        allow_eviction: bool = False,
    ) -> None:
        if not isinstance(matrices, Mapping) or not matrices:
            raise ConfigError("matrices must name at least one Matrix, as in {'users': Matrix()}")
        segments: list[Any] = []
        if isinstance(prefix, (list, tuple)):
            segments.extend(prefix)
        elif prefix is not None:
            segments.append(prefix)
        try:
            self.name = parse_id(name, "name")
            self.matrices = {parse_id(label, "a matrix's name"): matrix for label, matrix in matrices.items()}
            self._prefix = [segment if callable(segment) else parse_id(segment, "prefix") for segment in segments]
        except InputError as error:
            raise ConfigError(str(error)) from None
        for label, matrix in self.matrices.items():
            if not isinstance(matrix, MatrixSettings):
                raise ConfigError(f"matrices[{label!r}] must be a Matrix, not {format_value(matrix)}")
        self.limit = limit
        self._owns_executor = not isinstance(redis, RedisExecutor)
        self._executor: RedisExecutor = (
            RedisExecutor(redis, allow_eviction=allow_eviction) if self._owns_executor else redis
        )
        self._store_by_tenant: dict[tuple[str, ...], ItemIdStore] = {}

    @classmethod
    def from_settings(
        cls,
        redis: Any,
        name: str,
        settings: PredictorSettings,
        *,
        tenant: PrefixSegment | None = None,
        allow_eviction: bool = False,
    ) -> Self:
        """Create the Predictor of a `[predictors.NAME]` table. `tenant` is appended to the table's prefix."""
        prefix = [segment for segment in (settings.prefix, tenant) if segment is not None]
        limit = None if settings.limit == "all" else settings.limit
        return cls(redis, name, matrices=settings.matrices, limit=limit, prefix=prefix, allow_eviction=allow_eviction)

    @property
    def limit(self) -> int | None:
        """The number of neighbours stored per item, or None for all. Setting it does not change stored lists."""
        return self._limit

    @limit.setter
    def limit(self, limit: int | None) -> None:
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ConfigError(f"limit must be a non-negative integer, or None for all, not {format_value(limit)}")
        self._limit = limit

    def close(self) -> None:
        """Close the connections that this Predictor opened. A client that was passed in stays open."""
        if self._owns_executor:
            self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_to_matrix(self, matrix: str, set: Id, *items: Ids, process: bool = False) -> None:
        """Add items, as separate arguments or one iterable, to a set. Scores change when the items are processed."""
        matrix = self._check_matrix(matrix)
        set_ids = [parse_id(set, "set")]
        self._add_and_process(matrix, dict.fromkeys(parse_variadic_ids(items), set_ids), process)

    def add_pairs(self, matrix: str, pairs: Iterable[tuple[Id, Id]], *, process: bool = False) -> None:
        """Add (set, item) pairs in bulk. All are validated before any is written."""
        self._add_and_process(self._check_matrix(matrix), group_pairs_by_item(pairs), process)

    def add_item(self, *items: Ids) -> None:
        """Register items in `all_items`, without adding them to a set."""
        pairs = [("", item_id) for item_id in parse_variadic_ids(items)]
        self._run_with_retries(lambda store: set_store.change_pairs(store, "register", "", pairs))

    def process(self) -> None:
        """Recompute every neighbour list from the sets."""
        self._run_with_retries(lambda store: self._make_updater(store).rebuild_lists())

    def process_items(self, *items: Ids) -> None:
        """Update these items' neighbour lists, and every list that changes to these items affect."""
        item_ids = parse_variadic_ids(items)
        self._run_with_retries(lambda store: self._make_updater(store).update_lists(item_ids))

    def delete_pair_from_matrix(self, matrix: str, set: Id, item: Id, *, process: bool = True) -> None:
        """Remove an item from one set. With `process=False`, the next processing of any kind updates the lists."""
        matrix = self._check_matrix(matrix)
        pair = (parse_id(set, "set"), parse_id(item, "item"))
        self._remove_and_process(lambda store: set_store.change_pairs(store, "remove", matrix, [pair]), process)

    def delete_from_matrix(self, matrix: str, item: Id, *, process: bool = True) -> None:
        """Remove an item from every set of one matrix."""
        matrix = self._check_matrix(matrix)
        item_id = parse_id(item, "item")
        self._remove_and_process(lambda store: set_store.remove_from_matrix(store, matrix, item_id), process)

    def delete_set(self, matrix: str, set: Id, *, process: bool = True) -> None:
        """Delete a set, such as a user. Its items remain in `all_items`."""
        matrix = self._check_matrix(matrix)
        set_id = parse_id(set, "set")
        self._remove_and_process(lambda store: set_store.remove_set(store, matrix, set_id), process)

    def delete_item(self, item: Id, *, process: bool = True) -> None:
        """Remove an item from every matrix, every neighbour list and `all_items`."""
        item_id = parse_id(item, "item")
        self._remove_and_process(lambda store: set_store.remove_item(store, item_id), process)

    def clean(self) -> None:
        """Delete all keys under this name and prefix, and no others."""
        self._run_with_retries(lambda store: set_store.delete_all_keys(store, self.matrices))

    def ensure_similarity_limit_is_obeyed(self) -> None:
        """Truncate the stored lists to `limit`, without recomputing scores."""
        if (limit := self.limit) is not None:
            self._run_with_retries(lambda store: self._make_updater(store).enforce_limit(limit))

    def similarities_for(
        self,
        item: Id,
        *,
        offset: int = 0,
        limit: int | None = None,
        with_scores: bool = False,
        exclusion_set: Ids = (),
    ) -> list[Any]:
        """Return a page of an item's stored neighbours, as ids or (id, score) pairs."""
        item_id = parse_id(item, "item")
        excluded_ids = parse_distinct_ids(exclusion_set, "exclusion_set")
        pagination = Pagination.from_arguments(offset, limit, with_scores)
        return self._run_with_retries(
            lambda store: queries.find_similar_items(store, item_id, excluded_ids, pagination)
        )

    def predictions_for(
        self,
        set: Id | None = None,
        *,
        matrix_label: str | None = None,
        item_set: Ids | None = None,
        offset: int = 0,
        limit: int | None = None,
        with_scores: bool = False,
        exclusion_set: Ids = (),
        on: Ids | None = None,
        boost: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Return a page of other items, ranked by the sum of their scores in the lists of `item_set` or a set's items.

        `boost` maps a matrix to set ids, or to `{"values": set_ids, "weight": weight}`: each of those sets adds the
        weight to all its items. `on` restricts the result to the items that it names.
        """
        if set is not None and matrix_label is not None:
            source: tuple[str, str] | list[str] = (self._check_matrix(matrix_label), parse_id(set, "set"))
        elif item_set is not None and set is None and matrix_label is None:
            source = parse_distinct_ids(item_set, "item_set")
        else:
            raise InputError("predictions_for needs either a set with its matrix_label, or an item_set")
        boosts = []
        if boost is not None:
            if not isinstance(boost, Mapping):
                raise InputError(f"boost must map matrix names to sets, not {format_value(boost)}")
            boosts = [SetBoost.from_argument(self._check_matrix(label), value) for label, value in boost.items()]
        excluded_ids = parse_distinct_ids(exclusion_set, "exclusion_set")
        allowed_ids = None if on is None else parse_distinct_ids(on, "on")
        pagination = Pagination.from_arguments(offset, limit, with_scores)
        return self._run_with_retries(
            lambda store: queries.predict_items(store, source, boosts, excluded_ids, allowed_ids, pagination)
        )

    def related_items(self, item: Id, matrix: str | None = None) -> list[str]:
        """Return the sorted items that currently share a set with `item`, in `matrix` or in any matrix."""
        item_id = parse_id(item, "item")
        matrices = self._select_matrices(matrix)
        return self._run_with_retries(lambda store: queries.find_related_items(store, item_id, matrices))

    def score(self, matrix: str, item: Id, other: Id) -> float:
        """Return one matrix's measure of two items from the current sets, ignoring `weight` and `max_set_size`."""
        settings = self.matrices[self._check_matrix(matrix)]
        item_id = parse_id(item, "item")
        other_id = parse_id(other, "other")
        return self._run_with_retries(lambda store: score_pair(store, matrix, settings, item_id, other_id))

    def sets_for(self, item: Id, matrix: str | None = None) -> list[str]:
        """Return the sorted ids of the sets that contain `item`, in `matrix` or in any matrix."""
        item_id = parse_id(item, "item")
        matrices = self._select_matrices(matrix)
        return self._run_with_retries(lambda store: queries.find_containing_sets(store, item_id, matrices))

    def items_for(self, matrix: str, set: Id) -> list[str]:
        """Return a set's items, sorted."""
        matrix = self._check_matrix(matrix)
        set_id = parse_id(set, "set")
        return sorted(self._run_with_retries(lambda store: set_store.read_member_ids(store, matrix, set_id)))

    def all_items(self) -> list[str]:
        """Return every item that was added and not removed by `delete_item`, sorted."""
        return sorted(self._run_with_retries(set_store.read_registered_ids))

    def _add_and_process(self, matrix: str, set_ids_by_item: dict[str, list[str]], process: bool) -> None:
        def add_pairs(store: ItemIdStore) -> None:
            pairs = ((set_id, item_id) for item_id, set_ids in set_ids_by_item.items() for set_id in set_ids)
            set_store.change_pairs(store, "add", matrix, pairs)
            if process and set_ids_by_item:
                self._make_updater(store).update_lists(list(set_ids_by_item))

        self._run_with_retries(add_pairs)

    def _remove_and_process(self, remove_pairs: Callable[[ItemIdStore], None], process: bool) -> None:
        def apply_removal(store: ItemIdStore) -> None:
            remove_pairs(store)
            if process:
                self._make_updater(store).update_lists([])

        self._run_with_retries(apply_removal)

    def _check_matrix(self, label: str) -> str:
        """Return `label` if it names a configured matrix, or raise `InputError`."""
        if not isinstance(label, str) or label not in self.matrices:
            raise InputError(f"{self.name} has no matrix {format_value(label)}; {suggest_name(label, self.matrices)}")
        return label

    def _select_matrices(self, label: str | None) -> list[str]:
        """Return `[label]`, or every matrix's name if it is None."""
        return list(self.matrices) if label is None else [self._check_matrix(label)]

    def _make_updater(self, store: ItemIdStore) -> SimilarityUpdater:
        return SimilarityUpdater(store, self.matrices, self.limit)

    def _run_with_retries[T](self, operation: Callable[[ItemIdStore], T]) -> T:
        """Return `operation(store)` for the current tenant, retrying with a new store after a `StaleDataError`."""
        tenant = tuple(
            parse_id(segment(), "the value of the prefix callable") if callable(segment) else segment
            for segment in self._prefix
        )
        for _ in range(MAX_ATTEMPTS):
            if (store := self._store_by_tenant.get(tenant)) is None:
                if len(self._store_by_tenant) >= MAX_CACHED_TENANTS:  # evict the oldest, on a copy for thread safety
                    self._store_by_tenant = dict(list(self._store_by_tenant.copy().items())[1:])
                store = ItemIdStore(self._executor, PredictorKeyspace([*tenant, self.name]))
                self._store_by_tenant[tenant] = store
            try:
                return operation(store)
            except StaleDataError as error:
                last_error = error
                self._store_by_tenant.pop(tenant, None)
        raise StorageError(f"the predictor {self.name!r} failed after {MAX_ATTEMPTS} attempts: {last_error}")
