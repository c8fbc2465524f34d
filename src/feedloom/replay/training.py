"""Trains the learned ranker, boosted trees with a listwise softmax loss, on features from the serving code."""

from collections.abc import Sequence

import lightgbm
import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.pipeline import run_pipeline
from feedloom.kernels.types import Scores
from feedloom.models.model_file import AttributeFeature, RankerModel, Tree
from feedloom.ranking.model_features.extractor import FeatureExtractor
from feedloom.replay.array_types import FeatureMatrix
from feedloom.replay.schedule import EvaluationRequest
from feedloom.storage.steps import Steps

_TOP_NEGATIVE_COUNT = 20  # per request: the irrelevant candidates that the blend ranks highest
_SAMPLED_NEGATIVE_COUNT = 40  # per request: a random sample of the other irrelevant candidates
_MISSING_VALUE = -1e37  # at serving time, NaN compares as less than every number
_MAX_NEGATIVE_THRESHOLD = float(np.nextafter(np.float32(-1e-35), np.float32(-1)))  # LightGBM rounds closer values to 0
_TREE_COUNT = 150
LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.1,
    "num_leaves": 16,
    "max_bin": 63,
    "min_data_in_leaf": 100,
    "lambda_l2": 10.0,
    "max_delta_step": 3.0,  # a confident error has almost no curvature, so its Newton step would overshoot
    "feature_fraction": 0.5,
    "bin_construct_sample_cnt": 50_000,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,  # on a busy machine, thread synchronisation costs more than it saves
    "verbosity": -1,
}


class TrainingSet:
    """Learning-to-rank data: one query group for each request whose candidates include the relevant item."""

    def __init__(
        self,
        nominator_names: Sequence[str],
        custom_features: Sequence[str],
        seed: int,
        attributes: Sequence[AttributeFeature] = (),
    ) -> None:
        self._extractor = FeatureExtractor(nominator_names, custom_features, attributes=attributes)
        self._attributes = list(attributes)
        self._custom_features = list(custom_features)
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        self._groups: list[FeatureMatrix] = []  # each (candidates, features), with the relevant item first
        self._score_offsets: list[Scores] = []  # each (candidates,)

    @property
    def request_count(self) -> int:
        return len(self._groups)

    def add_request(self, context: Context, surface: CompiledSurface, request: EvaluationRequest) -> Steps[None]:
        """Run the pipeline, and store the features of the relevant item and of a sample of negatives."""
        main_pass = (yield from run_pipeline(context, surface))[0]
        relevant_row = context.catalogue.find(request.relevant_items)[0]
        is_relevant = main_pass.candidates.rows[main_pass.order] == relevant_row
        negatives = main_pass.order[~is_relevant]
        if not is_relevant.any() or not len(negatives):
            return
        tail = negatives[_TOP_NEGATIVE_COUNT:]
        tail_sample = self._rng.permutation(tail)[:_SAMPLED_NEGATIVE_COUNT]
        selected = np.concatenate([main_pass.order[is_relevant], negatives[:_TOP_NEGATIVE_COUNT], tail_sample])
        self._groups.append(self._extractor.compute_table(context, main_pass.candidates).T[selected])

        # Correct the sampling bias: without an offset of log(1 / sampling rate), the model overrates the tail.
        offsets = np.zeros(len(selected))
        if len(tail_sample):
            offsets[-len(tail_sample) :] = np.log(len(tail) / len(tail_sample))
        self._score_offsets.append(offsets)

    def train_model(self, cutoff: float) -> RankerModel:
        """Train on the stored requests. `cutoff`, in Unix seconds, becomes the model's `fitted_until`."""
        group_sizes = np.array([len(group) for group in self._groups])
        features = replace_non_finite(np.concatenate(self._groups))
        dataset = lightgbm.Dataset(features, group=group_sizes, init_score=np.concatenate(self._score_offsets))
        parameters = LIGHTGBM_PARAMETERS | {"objective": compute_softmax_derivatives, "seed": self._seed}
        booster = lightgbm.train(parameters, dataset, _TREE_COUNT)
        return self._create_model(cutoff, trees=export_trees(booster), objectives={})

    def _create_model(self, cutoff: float, trees: list[Tree], objectives: dict[str, list[Tree]]) -> RankerModel:
        return RankerModel(
            fitted_until=cutoff,
            sources=self._extractor.sources,
            custom=self._custom_features,
            attributes=self._attributes,
            features=self._extractor.names,
            trees=trees,
            objectives=objectives,
        )


def compute_softmax_derivatives(scores: Scores, dataset: lightgbm.Dataset) -> tuple[Scores, Scores]:
    """Return the gradient and the diagonal Hessian of the negative log probability of each group's first item."""
    sizes = np.asarray(dataset.get_group())
    starts = np.cumsum(sizes) - sizes
    odds = np.exp(scores - np.maximum.reduceat(scores, starts).repeat(sizes))
    probabilities = odds / np.add.reduceat(odds, starts).repeat(sizes)
    gradient = probabilities.copy()
    gradient[starts] -= 1
    return gradient, probabilities * (1 - probabilities)


def replace_non_finite(features: FeatureMatrix) -> FeatureMatrix:
    """Replace NaN and infinities in place by finite values that compare as they do in serving. Return `features`."""
    return np.nan_to_num(features, copy=False, nan=_MISSING_VALUE, neginf=_MISSING_VALUE, posinf=-_MISSING_VALUE)


def export_trees(booster: lightgbm.Booster) -> list[Tree]:
    """Convert LightGBM's trees to the model file's format, in which each split divides an existing leaf."""
    trees = []
    for tree_info in booster.dump_model()["tree_info"]:
        splits = []
        leaves = [0.0]
        stack = [(0, tree_info["tree_structure"])]
        while stack:
            leaf_index, node = stack.pop()
            if "leaf_value" in node:
                leaves[leaf_index] = float(node["leaf_value"])
                continue
            threshold = float(node["threshold"])
            if _MAX_NEGATIVE_THRESHOLD < threshold < 0:
                threshold = _MAX_NEGATIVE_THRESHOLD
            splits.append((leaf_index, node["split_feature"], threshold))
            stack.append((leaf_index, node["left_child"]))  # the left child keeps the index
            stack.append((len(leaves), node["right_child"]))
            leaves.append(0.0)
        trees.append(Tree(splits=splits, leaves=leaves))
    return trees
