"""Selects the nominators to add to a surface whose blend the builds learn, so that its weights need no search."""

from collections.abc import Collection, Sequence

import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.filtering.nominations import NO_PACKED_NOMINATIONS, PackedNominations
from feedloom.kernels.types import NO_KEYS
from feedloom.nomination.merger import merge_nominations
from feedloom.nomination.runner import run_nominators
from feedloom.replay.metrics import compute_discount
from feedloom.replay.schedule import EvaluationRequest
from feedloom.storage.steps import Steps

NOMINATOR_PENALTY = 2e-3  # the fraction of the NDCG that a nominator must add


class NominatorAblation:
    """Measures what each of `optional_names` adds to the rest of `surface`, with and without the other optional ones.

    Two similar nominators add little to each other, so the first measure alone would reject both.
    """

    def __init__(self, surface: CompiledSurface, optional_names: Sequence[str]) -> None:
        self._surface = surface
        self._optional_names = optional_names
        self._total_ndcg = 0.0
        self._ndcg_gains = {name: np.zeros(2) for name in optional_names}  # with the others, and without them
        self.request_count = 0  # of requests whose relevant item was a candidate

    def add_request(self, context: Context, request: EvaluationRequest) -> Steps[None]:
        nominations = yield from run_nominators(context, self._surface.bound_nominators)
        relevant_row = int(context.catalogue.find(request.relevant_items)[0])

        def compute_ndcg_without(names: Collection[str]) -> float:
            ablated = [
                NO_PACKED_NOMINATIONS if name in names else packed
                for name, packed in zip(self._surface.names, nominations, strict=True)
            ]
            return self._compute_ndcg(context, ablated, relevant_row)

        full_ndcg = compute_ndcg_without(())
        if not full_ndcg:
            return
        self.request_count += 1
        self._total_ndcg += full_ndcg
        optional_names = set(self._optional_names)
        base_ndcg = compute_ndcg_without(optional_names)
        for name, packed in zip(self._surface.names, nominations, strict=True):
            if name in optional_names and packed != NO_PACKED_NOMINATIONS:
                self._ndcg_gains[name] += (
                    full_ndcg - compute_ndcg_without({name}),
                    compute_ndcg_without(optional_names - {name}) - base_ndcg,
                )

    def list_rejected_names(self) -> list[str]:
        """Return the optional nominators that add at most NOMINATOR_PENALTY by both measures."""
        min_gain = NOMINATOR_PENALTY * self._total_ndcg
        return [name for name, gains in self._ndcg_gains.items() if gains.max() <= min_gain]

    def _compute_ndcg(self, context: Context, nominations: list[PackedNominations], relevant_row: int) -> float:
        """Return the NDCG over all candidates. Ties count against the relevant item."""
        surface = self._surface
        candidates = merge_nominations(
            context.catalogue, surface.names, nominations, surface.weights, surface.candidates, NO_KEYS
        )
        is_relevant = candidates.rows == relevant_row
        if not is_relevant.any():
            return 0.0
        scores = np.asarray(surface.ranker.score(context, candidates))
        return float(compute_discount(int(np.count_nonzero(scores >= scores[is_relevant][0])) - 1))
