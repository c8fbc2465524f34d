"""The values of a learned blend, for `doctor` and the console."""

from typing import NamedTuple

from feedloom.models.blend_model import BlendModel
from feedloom.ranking.blend_factors import FACTORS
from feedloom.ranking.blend_sources import compute_source_effects


class BlendSummary(NamedTuple):
    """All values are in log odds, before the stated weights multiply them."""

    request_count: int
    trained_until: float  # Unix seconds
    is_update_accepted: bool  # False if the last training validated worse than the coefficients that it started from
    sources: dict[str, float]  # what each source adds to its first item, in descending order
    factors: dict[str, float]  # coefficients

    @classmethod
    def from_model(cls, model: BlendModel) -> BlendSummary:
        effects = compute_source_effects(model)
        return cls(
            request_count=model.request_count,
            trained_until=model.trained_until,
            is_update_accepted=model.validation_loss < model.previous_loss,
            sources={name: round(effects[name], 2) for name in sorted(effects, key=effects.__getitem__, reverse=True)},
            factors={name: round(model.coefficients[name], 2) for name, *_ in FACTORS if name in model.coefficients},
        )

    def format_message(self) -> str:
        sources, factors = (
            ", ".join(f"{name} {value:+.2f}" for name, value in values.items())
            for values in (self.sources, self.factors)
        )
        note = "" if self.is_update_accepted else " The last update validated worse, and was discarded."
        return f"Learned from {self.request_count:,} requests.{note} Sources: {sources}. Factors: {factors}."
