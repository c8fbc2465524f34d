"""Trains a classifier for each objective, which predicts the probability that an impression gets that event."""

from collections.abc import Sequence

import lightgbm
import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.pipeline import run_pipeline
from feedloom.models.model_file import AttributeFeature, RankerModel
from feedloom.replay.schedule import EvaluationRequest
from feedloom.replay.training import LIGHTGBM_PARAMETERS, TrainingSet, export_trees, replace_non_finite
from feedloom.storage.steps import Steps

MIN_POSITIVE_COUNT = 20  # of an objective's training examples
_SAMPLED_NEGATIVE_COUNT = 30  # per request, if the log has no impressions
_MAX_TREE_COUNT = 100
_EARLY_STOPPING_ROUNDS = 10
_EARLY_STOPPING_FRACTION = 0.15  # the latest examples, which determine the number of trees
_PARAMETERS = LIGHTGBM_PARAMETERS | {"objective": "binary", "min_data_in_leaf": 50, "max_delta_step": 10.0}


class ObjectiveTrainingSet(TrainingSet):
    """One example for each impression whose item is among its request's candidates.

    With `sample_negatives`, a random sample of the other candidates counts as impressions without events.
    """

    def __init__(
        self,
        nominator_names: Sequence[str],
        custom_features: Sequence[str],
        seed: int,
        attributes: Sequence[AttributeFeature],
        objectives: Sequence[str],
        sample_negatives: bool,
    ) -> None:
        super().__init__(nominator_names, custom_features, seed, attributes)
        self._sample_negatives = sample_negatives
        self._positive_indices: dict[str, list[int]] = {name: [] for name in objectives}
        self._example_count = 0

    def add_request(self, context: Context, surface: CompiledSurface, request: EvaluationRequest) -> Steps[None]:
        """Run the pipeline, and store the features and labels of the request's impressions."""
        assert request.labels is not None
        main_pass = (yield from run_pipeline(context, surface))[0]
        labels_by_row = dict(
            zip(context.catalogue.find(list(request.labels)).tolist(), request.labels.values(), strict=True)
        )
        rows = main_pass.candidates.rows
        is_impressed = np.isin(rows[main_pass.order], list(labels_by_row))
        selected = main_pass.order[is_impressed]
        if not len(selected):
            return
        for index, row in enumerate(rows[selected].tolist(), self._example_count):
            for name in labels_by_row[row]:
                self._positive_indices[name].append(index)
        if self._sample_negatives:
            negatives = self._rng.permutation(main_pass.order[~is_impressed])[:_SAMPLED_NEGATIVE_COUNT]
            selected = np.concatenate([selected, negatives])
        self._groups.append(self._extractor.compute_table(context, main_pass.candidates).T[selected])
        self._example_count += len(selected)

    def train_model(self, cutoff: float) -> RankerModel:
        """Train the objectives that have at least `MIN_POSITIVE_COUNT` positive examples."""
        features = replace_non_finite(np.concatenate(self._groups))
        split = int(len(features) * (1 - _EARLY_STOPPING_FRACTION))
        parameters = _PARAMETERS | {"seed": self._seed}
        objectives = {}
        for name, indices in self._positive_indices.items():
            if len(indices) < MIN_POSITIVE_COUNT:
                continue
            labels = np.zeros(len(features))
            labels[indices] = 1
            trial = lightgbm.train(
                parameters,
                lightgbm.Dataset(features[:split], labels[:split]),
                _MAX_TREE_COUNT,
                valid_sets=[lightgbm.Dataset(features[split:], labels[split:])],
                callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
            )
            booster = lightgbm.train(parameters, lightgbm.Dataset(features, labels), max(trial.best_iteration, 1))
            objectives[name] = export_trees(booster)
        return self._create_model(cutoff, trees=[], objectives=objectives)
