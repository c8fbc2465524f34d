"""The options that define an offline evaluation, and the test window that they select."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator

from feedloom.builder.basket_artifact import BASKETS
from feedloom.config import Count, Settings
from feedloom.config.loading import describe_errors
from feedloom.config.schema import Position
from feedloom.engine.compiled_config import CompiledConfig
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.errors import InputError
from feedloom.ingest import Log
from feedloom.ranking.learned import LearnedRanker
from feedloom.records import parse_seconds
from feedloom.replay.sampling import (
    LeaveOneOutSampler,
    NextItemSampler,
    RequestSampler,
    SessionSampler,
    resolve_target_types,
)
from feedloom.replay.timeline import Timeline

Mode = Literal["ranking", "session", "basket"]
TRAINING_FRACTION = 0.8  # by default `fit` reads this fraction of a log, and `replay` tests on the rest
_BASKET_SURFACES = ("cart", "related")


class EvaluationProtocol(Settings):
    """Validated options. The fields are named after the parameters of `replay` and `fit`, for error messages."""

    model_config = Settings.model_config | ConfigDict(strict=False)

    surface: str = "home"
    mode: Mode | None = None
    start: float | None = None
    until: float | None = None
    targets: Sequence[str] = ()
    seed: Annotated[int, Field(ge=0, lt=2**30)] = 0
    limit: Position = 10
    requests: Count = 4000
    builds: Annotated[int, Field(ge=1, le=1000)] = 5
    trials: Count = 1  # used by `fit` only

    @field_validator("start", "until", mode="before")
    @classmethod
    def _parse_time(cls, value: object) -> object:
        return None if value is None else parse_seconds(value, "start or until")

    @classmethod
    def from_options(cls, log: Log, plan: CompiledConfig, **options: Any) -> Self:
        """Validate `options`. Unless `mode` is given, infer it from the surface and the log."""
        if not isinstance(log, Log):
            raise InputError(f"log must be what feedloom.ingest.read returns, not {log!r:.80}")
        try:
            protocol = cls.model_validate(options)
        except ValidationError as error:
            raise InputError("; ".join(f"{path}: {message}" for path, message in describe_errors(cls, error))) from None
        surface = plan.get_surface(protocol.surface, None)
        if protocol.mode is not None:
            return protocol
        has_baskets = "baskets" in log.counts
        if protocol.surface in _BASKET_SURFACES or (BASKETS in surface.live_artifacts and has_baskets):
            return protocol.model_copy(update={"mode": "basket"})
        if has_baskets and "events" not in log.counts:
            raise InputError("baskets test a surface that is given items; pass --surface cart or --surface related")
        return protocol.model_copy(update={"mode": "ranking"})

    def create_sampler(self, timeline: Timeline, plan: CompiledConfig) -> RequestSampler:
        if self.mode == "basket":
            return LeaveOneOutSampler(timeline, single_context_item=self.surface == "related", seed=self.seed)
        target_types = resolve_target_types(plan.config.events, self.targets)
        allow_repeats = plan.get_surface(self.surface, None).settings.repeats
        if self.mode == "session":
            return SessionSampler(timeline, target_types, allow_repeats, self.seed)
        return NextItemSampler(timeline, target_types, allow_repeats)

    def get_test_window(self, sampler: RequestSampler) -> tuple[int, int]:
        """Return the start and the exclusive stop of the test window, as indices into `sampler.times`."""
        times = sampler.times
        stop = len(times) if self.until is None else int(times.searchsorted(self.until))
        start = int(stop * TRAINING_FRACTION) if self.start is None else int(times.searchsorted(self.start))
        return start, stop


def get_training_cutoff(surface: CompiledSurface) -> float | None:
    """Return the latest `fitted_until` of `surface`, its variants and their models in Unix seconds, or None."""
    cutoffs = []
    for variant in (surface, *surface.variants):
        cutoffs.append(variant.settings.fitted_until)
        if isinstance(variant.ranker, LearnedRanker):
            cutoffs.append(variant.ranker.trained_model.fitted_until)
    return max((cutoff for cutoff in cutoffs if cutoff is not None), default=None)


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def format_cutoff(seconds: float, is_shuffled: bool) -> str:
    """Format a training cutoff. Shuffled baskets have synthetic times, which would print as dates in 1970."""
    return "a random split of its baskets" if is_shuffled else format_time(seconds)
