"""Hyperparameter search for a surface's nominators and its blend, with Optuna.

The log is played once, and each nominator's results are captured at the largest limit and at several half-lives. A
trial truncates those results, and runs the engine's own merger and blend on them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from feedloom.components.context import Context
from feedloom.components.nominator import Nominator
from feedloom.config.types import format_duration
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.filtering.nominations import (
    NO_PACKED_NOMINATIONS,
    PackedNominations,
    truncate_nominations,
    unpack_nominations,
)
from feedloom.index.catalogue import Catalogue
from feedloom.index.profile import DatasetProfile
from feedloom.ingest.options import Progress
from feedloom.kernels.types import NO_KEYS, NO_ROWS, Rows, Scores
from feedloom.nomination.merger import merge_nominations
from feedloom.nomination.runner import BoundNominator, run_nominators
from feedloom.ranking.blend import BlendRanker
from feedloom.ranking.features import FEATURE_NAMES, POPULARITY, compute_features
from feedloom.ranking.model_features.base import HALF_LIVES
from feedloom.replay.ablation import NOMINATOR_PENALTY
from feedloom.replay.array_types import BlendFeatures
from feedloom.replay.metrics import compute_discount
from feedloom.replay.schedule import EvaluationRequest
from feedloom.storage.steps import Steps

type ParameterKey = tuple[str, str]  # a nominator's name or RANKER, and the name of one of its options
type Parameters = dict[ParameterKey, Any]
type SearchSpace = dict[ParameterKey, BaseDistribution]

RANKER = "(ranker)"
_LIMITS = 25, 50, 100, 200, 400
_BLEND_FACTORS = "merged", "freshness", "popularity", "distance", "affinity", "quality"
_HALF_LIFE_GRID = list(HALF_LIVES.values())  # the learned ranker's, so that a process keeps few sets of decayed counts
_ITEM_PENALTY = 1e-5  # fraction of the objective, for each item of a nominator's limit
_MAX_PARAMETERS_PER_STUDY = 6  # a few dozen trials cannot search more dimensions


class _CapturedRequest(NamedTuple):
    """The data that is needed to rank one request again with other parameters."""

    catalogue: Catalogue
    profile: DatasetProfile
    nominations: dict[tuple[str, float | None], PackedNominations]  # by nominator name and half-life
    rows: Rows  # the sorted union of `nominations`
    features: BlendFeatures  # one column for each of `rows`
    popularity: dict[float | None, Scores]  # of `rows`, by half-life
    relevant_row: int


class Tuner:
    """Captures requests, and then searches for the parameters that rank their relevant items highest.

    The nominators in `optional_names` are removed if the objective is higher without them.
    """

    def __init__(self, surface: CompiledSurface, optional_names: Sequence[str], candidate_count: int) -> None:
        self._nominators = {nominator.name: nominator for nominator in surface.nominators}
        self._optional_names = optional_names
        self._candidate_count = candidate_count
        self._blend = surface.ranker if type(surface.ranker) is BlendRanker else BlendRanker()
        self._capture_nominators = {
            (nominator.name, half_life): _copy_for_capture(nominator, half_life)
            for nominator in surface.nominators
            for half_life in _list_half_lives(nominator)
        }
        self._requests: list[_CapturedRequest] = []
        self._active_names: set[str] = set()  # nominators that returned an item; the others cannot be tuned

    @property
    def request_count(self) -> int:
        return len(self._requests)

    def add_request(self, context: Context, request: EvaluationRequest) -> Steps[None]:
        """Run the nominators, and store their results if they include the relevant item."""
        results = yield from run_nominators(
            context, [BoundNominator(nominator) for nominator in self._capture_nominators.values()]
        )
        nominations = dict(zip(self._capture_nominators, results, strict=True))
        self._active_names.update(name for (name, _), packed in nominations.items() if packed != NO_PACKED_NOMINATIONS)
        rows = np.unique(np.concatenate([NO_ROWS, *(unpack_nominations(packed).rows for packed in results)]))
        relevant_row = int(context.catalogue.find(request.relevant_items)[0])
        if relevant_row not in rows:
            return
        popularity = {half_life: context.popularity(rows, half_life) for half_life in _list_half_lives(self._blend)}
        self._requests.append(
            _CapturedRequest(
                catalogue=context.catalogue,
                profile=context.profile,
                nominations=nominations,
                rows=rows,
                features=compute_features(context, rows),
                popularity=popularity,
                relevant_row=relevant_row,
            )
        )

    def optimise_parameters(self, trial_count: int, seed: int, progress: Progress) -> Parameters:
        """Run a block coordinate search, and return the best parameters. A weight of 0 removes a nominator."""
        best: Parameters = {(name, "weight"): 0.0 for name in self._optional_names if name not in self._active_names}
        best_score = self._compute_objective(best)
        spaces = list(self._iterate_search_spaces())
        trials_per_space = max(trial_count // len(spaces), 1)
        for index, space in enumerate(spaces):
            progress("Tuning", index, len(spaces))
            best, best_score = self._run_study(best, best_score, space, trials_per_space, seed + index)
        for name in self._optional_names:
            if name not in self._active_names:
                continue
            ablated = best | {(name, "weight"): 0.0}
            score = self._compute_objective(ablated)
            if score > best_score:
                best = ablated
                best_score = score
        return best

    def _iterate_search_spaces(self) -> Iterator[SearchSpace]:
        """Yield the blocks of parameters to search, omitting those that have no effect on the captured requests."""
        sample = self._requests[::10]
        feature_values = dict(
            zip(FEATURE_NAMES, np.concatenate([request.features for request in sample], axis=1), strict=True)
        )
        blend_space: SearchSpace = {
            (RANKER, name): FloatDistribution(0.1, 4, log=True)
            for name in _BLEND_FACTORS
            if name not in feature_values or len(np.unique(feature_values[name])) > 1
        }
        weight_space: SearchSpace = {}
        discrete_space: SearchSpace = {(RANKER, "half_life"): CategoricalDistribution(_list_half_lives(self._blend))}
        for name, nominator in self._nominators.items():
            if name not in self._active_names:
                continue
            weight_space[name, "weight"] = FloatDistribution(0.03, 5, log=True)
            discrete_space[name, "limit"] = CategoricalDistribution(sorted({nominator.limit, *_LIMITS}))
            if _depends_on_half_life(nominator, sample):
                discrete_space[name, "half_life"] = CategoricalDistribution(_list_half_lives(nominator))
        for space in (blend_space, weight_space, discrete_space, blend_space):
            block_count = math.ceil(len(space) / _MAX_PARAMETERS_PER_STUDY)
            for index in range(block_count):
                yield dict(list(space.items())[index::block_count])

    def _run_study(
        self, best: Parameters, best_score: float, space: SearchSpace, trial_count: int, seed: int
    ) -> tuple[Parameters, float]:
        """Vary the parameters of `space`, starting from `best`. Return the new best parameters and their score."""
        keys = {".".join(key): key for key in space}  # by Optuna's parameter name
        distributions = {name: space[key] for name, key in keys.items()}
        initial = {name: _clip_value(self._get_value(best, *key), space[key]) for name, key in keys.items()}
        study = _create_study(seed)
        study.add_trial(optuna.trial.create_trial(params=initial, distributions=distributions, value=best_score))
        for _ in range(trial_count):
            trial = study.ask(distributions)
            parameters = best | {keys[name]: _round_value(keys[name], value) for name, value in trial.params.items()}
            score = self._compute_objective(parameters)
            study.tell(trial, score)
            if score > best_score:
                best = parameters
                best_score = score
        return best, best_score

    def _get_value(self, parameters: Parameters, name: str, option: str) -> Any:
        """Return the option's value in `parameters`, else its configured value, else None."""
        component = self._blend if name == RANKER else self._nominators[name]
        return parameters.get((name, option), getattr(component, option, None))

    def _compute_objective(self, parameters: Parameters) -> float:
        """Return the summed NDCG over all candidates, reduced by the size penalties.

        It has less variance than the NDCG of one page, and it rewards recall.
        """
        names = [
            name
            for name in self._nominators
            if name in self._active_names and self._get_value(parameters, name, "weight")
        ]
        weights = np.array([self._get_value(parameters, name, "weight") for name in names], float)
        half_lives = {name: self._get_value(parameters, name, "half_life") for name in names}
        limits = {name: self._get_value(parameters, name, "limit") for name in names}
        blend = BlendRanker(
            **{
                option: self._get_value(parameters, RANKER, option)
                for option in (*_BLEND_FACTORS, "half_life", "content_sources")
            }
        )
        total_ndcg = 0.0
        for request in self._requests:
            nominations = [
                truncate_nominations(request.nominations[name, half_lives[name]], limits[name]) for name in names
            ]
            candidates = merge_nominations(
                request.catalogue, names, nominations, weights, self._candidate_count, NO_KEYS
            )
            relevant_indices = (candidates.rows == request.relevant_row).nonzero()[0]
            if not len(relevant_indices):
                continue
            columns = request.rows.searchsorted(candidates.rows)
            candidate_features = request.features.take(columns, axis=1)
            candidate_features[POPULARITY] = request.popularity[blend.half_life].take(columns)
            scores = blend.score_features(candidate_features, candidates, request.profile)
            rank = int(np.count_nonzero(scores >= scores[relevant_indices[0]])) - 1  # ties count against it
            total_ndcg += compute_discount(rank)
        penalty = sum(NOMINATOR_PENALTY + _ITEM_PENALTY * limit for limit in limits.values())
        return float(total_ndcg * (1 - penalty))


def apply_parameters(parameters: Mapping[ParameterKey, Any], table: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the surface's `table` with `parameters` set, and with a blend as its ranker."""
    components: dict[str, dict[str, Any]] = {RANKER: {"kind": "blend"}}
    ranker = table.get("ranker", {})
    if ranker.get("kind", "blend") == "blend":
        components[RANKER] |= ranker
    components |= {name: dict(options) for name, options in table["nominators"].items()}
    for (name, option), value in parameters.items():
        if option == "weight" and not value:
            del components[name]
        elif name in components and value is not None:
            components[name][option] = format_duration(value) if option == "half_life" else value
    ranker = components.pop(RANKER)
    return table | {"ranker": ranker, "nominators": components}


def _list_half_lives(component: Nominator | BlendRanker) -> list[Any]:
    """Return the half-lives to try in seconds, the configured one first.

    None stands for the half-life that a build estimates, or for a nominator without that option.
    """
    configured = getattr(component, "half_life", None)
    if not (component.built_in and hasattr(component, "half_life")):
        return [configured]
    if configured is None:
        return [None, *_HALF_LIFE_GRID[1::2]]
    shorter = [half_life for half_life in _HALF_LIFE_GRID if half_life < configured]
    longer = [half_life for half_life in _HALF_LIFE_GRID if half_life > configured]
    return [configured, *shorter[-1:], *longer[:1]]


def _depends_on_half_life(nominator: Nominator, requests: Sequence[_CapturedRequest]) -> bool:
    """Return whether the scores that `nominator` gave in `requests` differ between half-lives."""
    distinct_scores = {
        b"".join(
            unpack_nominations(request.nominations[nominator.name, half_life]).scores.tobytes() for request in requests
        )
        for half_life in _list_half_lives(nominator)
    }
    return len(distinct_scores) > 1


def _copy_for_capture(nominator: Nominator, half_life: float | None) -> Nominator:
    """Return a copy of `nominator` with `half_life`, and with the largest limit that a trial may use."""
    options: dict[str, float] = {"limit": max(nominator.limit, _LIMITS[-1])}
    if half_life is not None:
        options["half_life"] = half_life
    return nominator.model_copy(update=options)


def _create_study(seed: int) -> optuna.Study:
    """Create a study, without Optuna's log message about it."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=3, seed=seed)
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


def _clip_value(value: Any, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, FloatDistribution):
        return min(max(value or 0.0, distribution.low), distribution.high)
    return value


def _round_value(key: ParameterKey, value: Any) -> Any:
    """Round a continuous parameter to two significant digits; further digits are noise."""
    _, option = key
    return value if option in ("limit", "half_life") else float(f"{value:.2g}")
