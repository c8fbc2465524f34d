"""EASE: a linear item-to-item model, applied to the request's items or else to the user's recent items."""

from functools import cached_property
from typing import ClassVar

from feedloom.builder.artifact import Artifact
from feedloom.builder.artifact_names import name_by_settings
from feedloom.builder.ease_artifact import DEFAULT_REGULARISATION, EaseNeighbours, ModelSize, Regularisation
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.nomination.seeds import PositionDecay, nominate_neighbours, select_seeds
from feedloom.storage.steps import Steps


@register_built_in("ease")
class EaseNominator(Nominator):
    """An item's score is the sum of `seed weight * model weight` over the seeds."""

    inline: ClassVar[bool] = True

    seeds: Fanout = 30
    neighbours: Fanout = 50
    half_life: Duration = 14 * 86400.0
    position_decay: PositionDecay = 0.3
    regularisation: Regularisation = DEFAULT_REGULARISATION
    max_items: ModelSize | None = None
    reason: str = "Matches items you engaged with"

    def list_artifacts(self) -> list[Artifact]:
        model = EaseNeighbours(max_length=self.neighbours, regularisation=self.regularisation, max_items=self.max_items)
        return [name_by_settings(model, ignored_settings=("max_length",))]

    def nominate(self, context: Context) -> Steps[Nominations]:
        seeds, weights = select_seeds(context, self.seeds, self.half_life, self.position_decay)
        return (
            yield from nominate_neighbours(context, self._artifact_name, seeds, weights, self.neighbours, self.limit)
        )

    @cached_property
    def _artifact_name(self) -> str:
        return self.list_artifacts()[0].name
