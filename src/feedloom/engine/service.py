"""The public calls, each written once as an I/O generator that `Engine` and `AsyncEngine` both run.

A method holds the call's signature and documentation. Its implementation belongs in a module of this package.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from time import monotonic, perf_counter
from typing import Any, Literal, Unpack

from feedloom.builder.build import ProgressCallback, run_build
from feedloom.components.request import Request
from feedloom.config import ConfigSource
from feedloom.config.bundle import ConfigBundle
from feedloom.engine import deployment, privacy, relationships, user_state
from feedloom.engine.arguments import FeedOptions, parse_bounded_ids, parse_request
from feedloom.engine.author_suggestions import AuthorSuggestion, suggest_authors
from feedloom.engine.baskets import Baskets, add_baskets
from feedloom.engine.batch_serving import serve_pages, split_users
from feedloom.engine.build_context import create_build_context, select_executor
from feedloom.engine.compiled_config import CompiledConfig, compile_config
from feedloom.engine.deployment_follower import DeploymentFollower
from feedloom.engine.embeddings import clear_embeddings, embed_items
from feedloom.engine.events import record_events
from feedloom.engine.explain import Explanation, explain_item
from feedloom.engine.item_attributes import AttributeUpdates, update_attributes
from feedloom.engine.items import add_items, get_items, set_audience, set_removed, update_item
from feedloom.engine.mutes import set_mutes
from feedloom.engine.page import Page
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.replica_factory import ReplicaFactory
from feedloom.engine.reports import GroupBy, ItemStats, Report, get_item_stats, get_report
from feedloom.engine.runtime import Runtime
from feedloom.engine.serving import serve_page
from feedloom.engine.suspension import set_suspended
from feedloom.engine.user_merge import merge_users
from feedloom.errors import ConfigError, InputError, format_value
from feedloom.records import (
    Attribute,
    Event,
    Id,
    Item,
    Time,
    accept_long_integer_ids,
    parse_bounded_attributes,
    parse_id,
    parse_ids,
    parse_number,
)
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.clients import get_server_address, is_embedded
from feedloom.storage.deployments import Deployment
from feedloom.storage.feedback import FeedbackStore
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
from feedloom.storage.users import update_blocks, update_follows

Observer = Callable[[Page], None]
_logger = logging.getLogger("feedloom")


class EngineService:
    def __init__(
        self,
        config: ConfigSource,
        namespace: str,
        clock: Callable[[], float],
        observers: Iterable[Observer],
        redis: Any,
    ) -> None:
        """`redis` is the URL or the client that the engine was given."""
        if not sys._is_gil_enabled():  # requests read shared arrays without a lock
            raise ConfigError("the engine needs the GIL; start this free-threaded Python with PYTHON_GIL=1")
        if not callable(clock):
            raise ConfigError(f"clock must be a function that returns Unix seconds, not {format_value(clock)}")
        try:
            keys = Keyspace(parse_id(namespace, "namespace"))
        except InputError as error:
            raise ConfigError(str(error)) from None
        compiled_config = compile_config(config)
        self._config_source = _make_absolute(config)
        self.observers = list(observers)
        self._replica_factory = ReplicaFactory(keys, is_embedded(redis), get_server_address(redis))
        self._redis_url = redis if isinstance(redis, str) and not is_embedded(redis) else None
        self.follower = DeploymentFollower(keys, self._apply_config, is_following=config is None)
        self.runtime = Runtime(
            keys=keys,
            items=CatalogueStore(keys),
            compiled_config=compiled_config,
            replica=self._replica_factory.create_replica(compiled_config),
            clock=clock,
            feedback=FeedbackStore(keys),
            follower=self.follower,
        )

    def add_items(self, items: Iterable[Item]) -> Steps[None]:
        """Add items, or replace their fields. An omitted `created` keeps its value, or defaults to now."""
        return add_items(self.runtime, items)

    def update_item(self, /, id: Id, **fields: Any) -> Steps[None]:
        """Change only these fields of an item that was added. None clears one."""
        return update_item(self.runtime, id, fields)

    def update_attributes(self, updates: AttributeUpdates) -> Steps[None]:
        """Merge attributes into added items, given as {id: {name: value}}. None deletes an attribute."""
        return update_attributes(self.runtime, updates)

    def get_items(self, ids: Iterable[Id]) -> Steps[list[Item | None]]:
        """Return each item as it was added, even if removed, or None for an id that was never added."""
        return get_items(self.runtime, ids)

    def remove_items(self, ids: Iterable[Id]) -> Steps[None]:
        """Exclude items from every feed until they are restored, even if they are added later or again."""
        return set_removed(self.runtime, ids, True)

    def restore_items(self, ids: Iterable[Id]) -> Steps[None]:
        """Reverse `remove_items`."""
        return set_removed(self.runtime, ids, False)

    def embed_items(self) -> Steps[int]:
        """Embed each item that has no embedding from the configured model, and return how many were embedded.

        Call it after setting or changing `embeddings.model`. New items are embedded when they are added.
        """
        return embed_items(self.runtime)

    def clear_embeddings(self) -> Steps[None]:
        """Delete every item's embedding, so that the namespace accepts another dimension or model."""
        return clear_embeddings(self.runtime)

    def set_audience(self, author: Id, audience: Literal["public", "followers", "nobody"]) -> Steps[None]:
        """Set which users may be shown this author's items, by any nominator."""
        return set_audience(self.runtime, author, audience)

    def suspend_user(self, user: Id) -> Steps[None]:
        """Hide the user's items from everyone, and stop counting their events, until `reinstate_user`."""
        return set_suspended(self.runtime, parse_id(user, "user"), True)

    def reinstate_user(self, user: Id) -> Steps[None]:
        """Reverse `suspend_user`. The events that were recorded meanwhile count too."""
        return set_suspended(self.runtime, parse_id(user, "user"), False)

    def merge_users(self, source: Id, target: Id) -> Steps[None]:
        """Move the events, relationships, preferences and exposure of `source` to `target`. It is safe to retry."""
        return merge_users(self.runtime, parse_id(source, "source"), parse_id(target, "target"))

    def record(self, events: Iterable[Event]) -> Steps[None]:
        """Store events. Recording an event again has no effect."""
        return self._record_events(events, undo=False)

    def undo(self, events: Iterable[Event]) -> Steps[None]:
        """Cancel events permanently. An event without a time cancels all matching events recorded so far."""
        return self._record_events(events, undo=True)

    def add_baskets(self, baskets: Baskets) -> Steps[None]:
        """Store baskets, given as {id: items} or as such pairs. Adding one again replaces it; no items deletes it."""
        return add_baskets(self.runtime, baskets)

    def follow(self, user: Id, *authors: Id) -> Steps[None]:
        """Make `user` follow each of `authors`."""
        return relationships.set_relationships(self.runtime, update_follows, user, authors, is_present=True)

    def unfollow(self, user: Id, *authors: Id) -> Steps[None]:
        """Reverse `follow`."""
        return relationships.set_relationships(self.runtime, update_follows, user, authors, is_present=False)

    def block(self, user: Id, *authors: Id) -> Steps[None]:
        """Hide the items of `authors` from `user`, and the items of `user` from them."""
        return relationships.set_relationships(self.runtime, update_blocks, user, authors, is_present=True)

    def unblock(self, user: Id, *authors: Id) -> Steps[None]:
        """Reverse `block`."""
        return relationships.set_relationships(self.runtime, update_blocks, user, authors, is_present=False)

    def mute(
        self,
        user: Id,
        *,
        authors: Iterable[Id] = (),
        tags: Iterable[Id] = (),
        words: Iterable[str] = (),
        reposts_by: Iterable[Id] = (),
    ) -> Steps[None]:
        """Hide from `user` the items with these `authors`, `tags` or `words`, and the reposts by `reposts_by`."""
        values = {"authors": authors, "tags": tags, "words": words, "reposts_by": reposts_by}
        return set_mutes(self.runtime, parse_id(user, "user"), values, is_muted=True)

    def unmute(
        self,
        user: Id,
        *,
        authors: Iterable[Id] = (),
        tags: Iterable[Id] = (),
        words: Iterable[str] = (),
        reposts_by: Iterable[Id] = (),
    ) -> Steps[None]:
        """Reverse `mute`."""
        values = {"authors": authors, "tags": tags, "words": words, "reposts_by": reposts_by}
        return set_mutes(self.runtime, parse_id(user, "user"), values, is_muted=False)

    def follow_many(self, pairs: Iterable[tuple[Id, Id]]) -> Steps[None]:
        """`follow` for many (user, author) pairs, in far fewer round trips."""
        return relationships.follow_many(self.runtime, pairs)

    def set_interests(self, user: Id, tags: Iterable[Id]) -> Steps[None]:
        """Replace the tags in which the user has declared an interest."""
        return user_state.set_interests(self.runtime, parse_id(user, "user"), parse_bounded_ids(tags, "tags"))

    def set_user_attributes(self, user: Id, attributes: Mapping[str, Attribute | Iterable[Attribute]]) -> Steps[None]:
        """Replace the user's attributes, which `where`, plug-ins and features can read."""
        attributes_by_user = {parse_id(user, "user"): parse_bounded_attributes(attributes, "attributes")}
        return user_state.write_user_attributes(self.runtime, attributes_by_user)

    def build(
        self, *, progress: ProgressCallback = lambda *_: None, wait: bool = True, scheduler: str | None = None
    ) -> Steps[bool]:
        """Rebuild all derived data. `progress` is called with (stage, done, total).

        One build runs at a time. If another is running, wait for it and then build, or with `wait=False` return False.
        With `scheduler`, an address such as tcp://host:8786, it runs on that Dask cluster.
        """
        create_executor = select_executor(scheduler, self._redis_url)
        yield from self.follower.update()
        yield from flush_pending_pages(self.runtime)
        is_built = yield from run_build(create_build_context(self.runtime), progress, wait, create_executor)
        if is_built:
            yield from self.runtime.replica.follow_own_build(self.runtime.now())
        return is_built

    def feed(self, user: Id | None, surface: str = "home", **options: Unpack[FeedOptions]) -> Steps[Page]:
        """Return the user's next page. `FeedOptions` lists the options, such as `limit` and `location`."""
        request = parse_request(user, surface, options)
        steps = self._serve_request(request)
        return self._notify_observers(steps) if self.observers else steps

    def plan_feed_batches[U: Id | None](
        self, users: Iterable[U], surface: str, options: FeedOptions
    ) -> Iterator[Steps[list[tuple[U, Page]]]]:
        """Validate the arguments of `feed_many`, and return the steps that serve each batch of `users`."""
        request = parse_request(None, surface, options)
        return (self._serve_batch(request, batch, user_ids) for batch, user_ids in split_users(users))

    def rank(
        self,
        user: Id | None,
        ids: Iterable[Id] | Mapping[Any, float],
        surface: str = "home",
        **options: Unpack[FeedOptions],
    ) -> Steps[Page]:
        """Order the caller's own items, or a mapping of them to scores, as this surface would.

        Items that the surface may not show are omitted. Nothing is marked as served unless `peek=False`.
        """
        item_ids = parse_bounded_ids(ids, "ids")
        request = parse_request(user, surface, {"limit": len(item_ids), "peek": True, **options})
        scores = ids.values() if isinstance(ids, Mapping) else [1.0] * len(item_ids)
        request.supplied = {
            item_id: parse_number(score, f"ids[{item_id!r}]", -1e300, 1e300)
            for item_id, score in zip(item_ids, scores, strict=True)
        }
        return self._notify_observers(self._serve_request(request))

    def why(
        self, user: Id | None, item: Id, surface: str = "home", **options: Unpack[FeedOptions]
    ) -> Steps[Explanation]:
        """Explain whether the item would be on the user's next page and, if not, which stage and rule drop it."""
        return explain_item(self.runtime, parse_request(user, surface, options), parse_id(item, "item"))

    def suggest_authors(self, user: Id | None, limit: int = 10) -> Steps[list[AuthorSuggestion]]:
        """Return public authors that the user does not follow and may want to, best first."""
        return suggest_authors(self.runtime, user, limit)

    def get_item_stats(self, ids: Iterable[Id]) -> Steps[list[ItemStats | None]]:
        """Return each item's served, impression and event counts, or None for an unknown id."""
        return get_item_stats(self.runtime, parse_ids(ids, "ids"))

    def get_report(
        self,
        surface: str = "home",
        by: GroupBy = "variant",
        start: Time | None = None,
        end: Time | None = None,
        *,
        experiment: str | None = None,
    ) -> Steps[Report]:
        """Return CTR and event rates by variant, source or position, for the pages served from `start` until `end`.

        `experiment` keeps only the pages with that salt. By variant, it defaults to the salt of the latest page.
        """
        return get_report(self.runtime, surface, by, start, end, experiment)

    def seen(self, user: Id, ids: Iterable[Id], *, exposure_scope: str | None = None) -> Steps[list[bool]]:
        """Return, for each item, whether the user's exposure filter contains it: the default one, or a scope's."""
        return user_state.check_exposure(self.runtime, parse_id(user, "user"), parse_ids(ids, "ids"), exposure_scope)

    def is_known(self, user: Id) -> Steps[bool]:
        """Return whether the user has events, follows or interests, from which to personalise."""
        return user_state.has_signals(self.runtime, parse_id(user, "user"))

    def reset_exposure(self, user: Id, *, exposure_scope: str | None = None) -> Steps[None]:
        """Clear the user's exposures, in every scope or only in `exposure_scope`, so that items may recur."""
        return privacy.reset_exposure(self.runtime, parse_id(user, "user"), exposure_scope)

    def export_user(self, user: Id) -> Steps[dict[str, Any]]:
        """Return the user's stored data as JSON-serializable values."""
        with accept_long_integer_ids():
            user_id = parse_id(user, "user")
        return privacy.export_user(self.runtime, user_id)

    def forget_user(self, user: Id) -> Steps[None]:
        """Erase a user's state, items, follows and blocks at once. Derived data is erased at the next build.

        Other users' blocks of this user stay in force.
        """
        with accept_long_integer_ids():
            user_id = parse_id(user, "user")
        yield from privacy.forget_user(self.runtime, user_id)
        self.runtime.replica.delete_snapshots()

    def warm(self) -> Steps[None]:
        """Load the catalogue, counters and artifacts now, not in the first request. Raises if Redis is unreachable."""
        yield from self.follower.update()
        self.runtime.replica.last_serve_time = perf_counter()
        yield from self.runtime.replica.load_all(self.runtime.now())

    def reload(self, config: ConfigSource = None) -> Steps[None]:
        """Apply `config`, or reread the current source. An invalid one raises ConfigError and changes nothing.

        An engine that is given `config` stops following deployments.
        """
        source = self._config_source if config is None else config
        if source is None:
            yield from self.follower.update()
            return
        yield OFFLOAD_TO_THREAD
        compiled_config = compile_config(source)
        yield from self.follower.lock.acquire()
        try:
            yield from self._apply_config(compiled_config, preload=True)
            self._config_source = _make_absolute(source)
            self.follower.stop()
        finally:
            self.follower.lock.release()

    def deploy(self, config: ConfigSource, *, expected_version: str | None = None) -> Steps[str]:
        """Check `config`, and store it with its models as the namespace's configuration. Returns its version.

        Every engine without a configuration of its own follows it. With `expected_version`, the call raises InputError
        unless that version is the deployed one; "" expects none.
        """
        version = yield from deployment.deploy_config(self.runtime, config, expected_version)
        yield from self.follower.update()
        return version

    def rollback(self, *, expected_version: str | None = None) -> Steps[str | None]:
        """Return to the previous deployment. Returns its version, or None for the built-in configuration."""
        version = yield from deployment.roll_back_config(self.runtime, expected_version)
        yield from self.follower.update()
        return version

    def list_deployments(self) -> Steps[list[Deployment]]:
        """Return the stored deployments, newest first. The first is in force."""
        return deployment.list_deployments(self.runtime.keys)

    def get_deployed_config(self) -> Steps[ConfigBundle | None]:
        """Return the deployed configuration, as a dict whose `files` attribute holds its models, or None."""
        return deployment.read_deployed_config(self.runtime.keys)

    def _apply_config(self, compiled_config: CompiledConfig, preload: bool = False) -> Steps[None]:
        """Switch to `compiled_config`. A new replica is loaded first if `preload` is set or the old one is in use."""
        old = self.runtime
        replica = old.replica
        has_new_weights = compiled_config.config.events != old.compiled_config.config.events
        has_new_precisions = not set(compiled_config.precisions) <= set(replica.precisions)
        has_new_artifacts = compiled_config.artifacts != old.compiled_config.artifacts
        if has_new_weights or has_new_precisions or has_new_artifacts:
            replica = self._replica_factory.create_replica(compiled_config, replica.last_serve_time)
            if preload or old.replica.view is not None:
                yield from replica.load_all(old.now())
        replica.expect_events()
        self.runtime = replace(old, compiled_config=compiled_config, replica=replica)

    def _serve_request(self, request: Request) -> Steps[Page]:
        """Serve a page, and check for a new deployment in its first round trip if that is due."""
        if monotonic() < self.follower.next_check_time:
            return serve_page(self.runtime, request)
        return self.follower.run_with_check(lambda: serve_page(self.runtime, request))

    def _serve_batch[U](
        self, request: Request, users: list[U], user_ids: list[str | None]
    ) -> Steps[list[tuple[U, Page]]]:
        if request.variant is not None or request.surface not in self.runtime.compiled_config.surfaces:
            yield from self.follower.update()  # it may exist only in a newer deployment
        elif monotonic() >= self.follower.next_check_time:
            yield from self.follower.check()
        pages = yield from serve_pages(self.runtime, request, user_ids)
        for page in pages if self.observers else ():
            self._call_observers(page)
        return list(zip(users, pages, strict=True))

    def _record_events(self, events: Iterable[Event], undo: bool) -> Steps[None]:
        """A list can be read twice, so its event types are accepted from the moment that they are deployed."""
        if self.follower.is_following and isinstance(events, (list, tuple)):
            return self.follower.retry_after_update(lambda: record_events(self.runtime, events, undo))
        return record_events(self.runtime, events, undo)

    def _notify_observers(self, steps: Steps[Page]) -> Steps[Page]:
        page = yield from steps
        self._call_observers(page)
        return page

    def _call_observers(self, page: Page) -> None:
        for observer in self.observers:
            try:
                observer(page)
            except Exception:  # the page is already committed, so raising now would lose its items
                _logger.exception("an observer failed")


def _make_absolute(source: ConfigSource) -> ConfigSource:
    """Make a path absolute, so that `reload` finds the file after the working directory changes."""
    return os.path.abspath(source) if isinstance(source, (str, os.PathLike)) else source
