"""The stages of `fit`: tuning and training on a training window, and evaluation on a validation window."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedloom.components.base import FeedbackReads
from feedloom.config import Config
from feedloom.config.schema import Table
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.errors import InputError
from feedloom.ingest.options import Progress
from feedloom.models.model_file import AttributeFeature
from feedloom.ranking.blend import BlendRanker
from feedloom.ranking.learned import LearnedRanker
from feedloom.replay.ablation import NominatorAblation
from feedloom.replay.attribute_features import select_attribute_features
from feedloom.replay.comparison import EvaluatedVariant, build_report
from feedloom.replay.config_editor import ConfigEditor
from feedloom.replay.impressions import ImpressionSampler, get_default_objectives
from feedloom.replay.protocol import TRAINING_FRACTION, EvaluationProtocol
from feedloom.replay.results import Report
from feedloom.replay.sampling import RequestSampler
from feedloom.replay.schedule import ReplaySchedule
from feedloom.replay.simulator import Simulator
from feedloom.replay.timeline import Timeline

# The values of `Fitted.choice`, from the simplest variant to the most complex.
GIVEN = "given"
TUNED = "tuned"
LEARNED = "learned"
PREVIOUS = "previous"  # in a report only: the variant that the result replaces

MIN_TRAINING_REQUESTS = 300
MIN_VALIDATION_REQUESTS = 100
_MAX_TUNING_REQUESTS = 2000
_MAX_VALIDATION_REQUESTS = 3000
_TRAINING_START_FRACTION = 0.2  # of the records before the cutoff; earlier ones only warm up the engine
_VALIDATION_START_FRACTION = 0.85
_DEFAULT_CANDIDATE_COUNT = 256


class InsufficientDataError(InputError):
    """The log has too few usable records to fit."""


def has_learned_blend(surface: CompiledSurface) -> bool:
    return isinstance(surface.ranker, BlendRanker) and surface.ranker.learn


class FitJob:
    """Splits the records before the cutoff into a training and a validation window, and runs the stages of `fit`."""

    def __init__(
        self,
        editor: ConfigEditor,
        timeline: Timeline,
        protocol: EvaluationProtocol,
        sampler: RequestSampler,
        redis: Any,
        progress: Progress,
    ) -> None:
        self._editor = editor
        self._timeline = timeline
        self._protocol = protocol
        self._sampler = sampler
        self._redis = redis
        self._progress = progress
        self._notes: list[str] = []

        times = sampler.times
        if protocol.until is None:
            self.cutoff = float(times[int(len(times) * TRAINING_FRACTION)])
        else:
            self.cutoff = float(min(protocol.until, times[-1] + 0.001))
        self._validation_stop = int(times.searchsorted(self.cutoff))
        self._validation_start = int(self._validation_stop * _VALIDATION_START_FRACTION)
        self._training_start = int(self._validation_stop * _TRAINING_START_FRACTION)

        training_count = len(sampler.get_targets(self._training_start, self._validation_start))
        validation_count = len(sampler.get_targets(self._validation_start, self._validation_stop))
        if training_count < MIN_TRAINING_REQUESTS or validation_count < MIN_VALIDATION_REQUESTS:
            raise InsufficientDataError(
                f"the log is too small to learn from: it gives {training_count:,} requests for training and "
                f"{validation_count:,} for validation, and `fit` needs {MIN_TRAINING_REQUESTS} and "
                f"{MIN_VALIDATION_REQUESTS}. A request is one {sampler.target_description}. "
                "The built-in surfaces need no fitting, so serve those while the log grows"
            )

    def tune_surface(self, optional_nominators: dict[str, Table]) -> Table:
        """Tune on the second half of the training window. Return the tuned surface's table.

        A blend that builds learn only gains nominators. Any other ranker becomes a blend with searched hyperparameters.
        """
        from feedloom.replay.tuning import Tuner, apply_parameters  # needs the extra `fit`

        protocol = self._protocol
        name = protocol.surface
        nominators = self._editor.surface_table.get("nominators", {})
        added = {key: table for key, table in optional_nominators.items() if key not in nominators}
        candidate_count = self._editor.surface_table.get("candidates", _DEFAULT_CANDIDATE_COUNT)
        table = self._editor.surface_table | {"nominators": nominators | added, "candidates": candidate_count}
        schedule = self._sampler.create_schedule(
            start=(self._training_start + self._validation_start) // 2,
            stop=self._validation_start,
            max_requests=min(_MAX_TUNING_REQUESTS, protocol.requests),
            build_count=protocol.builds // 3,
        )
        with Simulator(self._timeline, self._editor.replace_surfaces({name: table}), self._redis) as simulator:
            surface = simulator.surfaces[name]
            tuner: NominatorAblation | Tuner
            if has_learned_blend(surface):
                tuner = NominatorAblation(surface, list(added))
            else:
                tuner = Tuner(surface, list(added), max(candidate_count, protocol.limit))
            for request in simulator.play_schedule(schedule, self._progress, "Capturing candidates"):
                context, _ = simulator.load_context(request, name, protocol.limit)
                simulator.run_steps(tuner.add_request(context, request))
        if not tuner.request_count:
            raise InsufficientDataError(
                f"no nominator of {name!r} returned a relevant item, so there is nothing to learn from"
            )
        if isinstance(tuner, NominatorAblation):
            return apply_parameters({(rejected, "weight"): 0.0 for rejected in tuner.list_rejected_names()}, table)
        return apply_parameters(tuner.optimise_parameters(protocol.trials, protocol.seed, self._progress), table)

    def create_impression_sampler(
        self, config: Config, objectives: Mapping[str, float] | None
    ) -> ImpressionSampler | None:
        """Return a sampler of the logged impressions if they suffice, else of events if `objectives` are given."""
        if self._protocol.mode == "basket":
            if objectives:
                raise InputError("objectives are event types, so they do not apply to a surface fitted on baskets")
            return None
        if len(self._timeline.impressions):
            weights = objectives or get_default_objectives(config, self._protocol.targets)
            sampler = ImpressionSampler(self._timeline, config, weights, self.cutoff, is_logged=True)
            training_count = len(sampler.find_engaged_pages(self._training_start, self._validation_start))
            validation_count = len(sampler.find_engaged_pages(self._validation_start, self._validation_stop))
            if training_count >= MIN_TRAINING_REQUESTS and validation_count >= MIN_VALIDATION_REQUESTS:
                return sampler
            self._notes.append(
                f"The log has {training_count:,} pages with an engagement for training and {validation_count:,} for "
                f"validation. Training on impressions needs {MIN_TRAINING_REQUESTS} and {MIN_VALIDATION_REQUESTS}."
            )
        if not objectives:
            return None
        return ImpressionSampler(self._timeline, config, objectives, self.cutoff, is_logged=False)

    def train_and_validate(
        self, tables: Mapping[str, Table], custom_features: Sequence[str], impressions: ImpressionSampler | None
    ) -> tuple[LearnedRanker | None, Report]:
        """Train a ranker for the surface `tables[TUNED]`, and evaluate it and all `tables`, in one playback of the log.

        Returns the ranker, or None if there was too little training data, and the validation report.
        """
        protocol = self._protocol
        training_schedule, validation_schedule = self._create_schedules(impressions)
        is_logged = impressions is not None and impressions.is_logged
        names = {name: self._editor.find_unused_surface_name(name) for name in tables} | {TUNED: protocol.surface}
        config = self._editor.replace_surfaces(
            {names[name]: _disable_exploration(table) if is_logged else table for name, table in tables.items()}
        )
        with Simulator(self._timeline, config, self._redis, record_impressions=is_logged) as simulator:
            surfaces = {name: simulator.surfaces[names[name]] for name in tables}
            if is_logged:  # for the features of engagement rates
                surfaces[TUNED].reads_feedback = max(surfaces[TUNED].reads_feedback, FeedbackReads.PERIODIC)
            ranker = self._train_ranker(simulator, training_schedule, custom_features, impressions)
            if ranker:
                surfaces[LEARNED] = replace(surfaces[TUNED], ranker=ranker)
            variants = self._evaluate_surfaces(simulator, validation_schedule, surfaces, is_logged)
        if is_logged:
            self._notes.append(
                "The log's impressions were used, so NDCG measures the order of each page's impressions."
            )
        requests = validation_schedule.requests
        return ranker, build_report(self._timeline, protocol, requests, variants, self._notes, is_logged)

    def _create_schedules(self, impressions: ImpressionSampler | None) -> tuple[ReplaySchedule, ReplaySchedule]:
        """Return the schedules of training and of validation."""
        protocol = self._protocol
        sampler = impressions or self._sampler
        training = sampler.create_schedule(
            start=self._training_start,
            stop=self._validation_start,
            max_requests=protocol.requests,
            build_count=protocol.builds,
        )
        window = self._validation_start, self._validation_stop, min(_MAX_VALIDATION_REQUESTS, protocol.requests)
        validation = sampler.create_schedule(*window, build_count=protocol.builds // 4)
        if impressions:
            validation = replace(validation, requests=impressions.sample_engaged_requests(*window))
        if not validation.requests:
            raise InsufficientDataError("no event in the validation window has an objective of positive weight")
        return training, validation

    def _train_ranker(
        self,
        simulator: Simulator,
        schedule: ReplaySchedule,
        custom_features: Sequence[str],
        impressions: ImpressionSampler | None,
    ) -> LearnedRanker | None:
        """Play `schedule` and train on it. Return None, and add a note, if it gives too little data."""
        from feedloom.replay.objective_training import MIN_POSITIVE_COUNT, ObjectiveTrainingSet  # need the extra `fit`
        from feedloom.replay.training import TrainingSet

        protocol = self._protocol
        attributes = self._select_attribute_features(schedule)
        arguments = simulator.surfaces[protocol.surface].names, custom_features, protocol.seed, attributes
        objectives = impressions.objectives if impressions else {}
        training_set = (
            ObjectiveTrainingSet(*arguments, list(objectives), sample_negatives=not impressions.is_logged)
            if impressions
            else TrainingSet(*arguments)
        )
        for request in simulator.play_schedule(schedule, self._progress, "Capturing features"):
            context, surface = simulator.load_context(request, protocol.surface, protocol.limit)
            simulator.run_steps(training_set.add_request(context, surface, request))
        if training_set.request_count < MIN_TRAINING_REQUESTS:
            self._notes.append(
                f"No ranker was trained: only {training_set.request_count:,} requests had the relevant item "
                f"among their candidates, and the minimum is {MIN_TRAINING_REQUESTS}."
            )
            return None
        self._progress("Training", 0, 0)
        model = training_set.train_model(self.cutoff)
        weights = {name: objectives[name] for name in model.objectives}
        if objectives and not any(weight > 0 for weight in weights.values()):
            self._notes.append(
                f"No ranker was trained: no objective of positive weight has {MIN_POSITIVE_COUNT} training events."
            )
            return None
        return LearnedRanker.from_model(model, weights)

    def _select_attribute_features(self, schedule: ReplaySchedule) -> list[AttributeFeature]:
        timeline = self._timeline
        return select_attribute_features(
            users=timeline.user_attributes.values(),
            requests=(
                timeline.get_request_attributes(request.user, request.position) or {} for request in schedule.requests
            ),
            items=timeline.items[: timeline.count_items_before(self.cutoff)],
        )

    def _evaluate_surfaces(
        self, simulator: Simulator, schedule: ReplaySchedule, surfaces: dict[str, CompiledSurface], is_logged: bool
    ) -> list[EvaluatedVariant]:
        """Have each of `surfaces` serve every request, or rank its impressions. Return one variant for each."""
        simulator.surfaces.update({f"fit:{name}": surface for name, surface in surfaces.items()})
        variants = [EvaluatedVariant(name=name) for name in surfaces]
        for request in simulator.play_schedule(schedule, self._progress, "Validating"):
            for variant in variants:
                evaluate = variant.rank_impressions if is_logged else variant.serve_request
                evaluate(simulator, request, f"fit:{variant.name}", self._protocol.limit)
        return variants


def _disable_exploration(table: Table) -> Table:
    """Return the surface's `table` without Thompson sampling, whose cost a replay measures but whose gain it cannot."""
    ranker = table.get("ranker", {})
    return table | {"ranker": ranker | {"exploration": 0.0}} if ranker.get("kind", "blend") == "blend" else table
