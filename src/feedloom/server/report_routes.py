"""The routes of reports and item statistics, and their schemas."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Response

from feedloom.engine.reports import GroupBy, ItemStats, Report, ReportRow
from feedloom.server.errors import ERROR_RESPONSES
from feedloom.server.responses import make_json_response
from feedloom.server.schemas import ItemIdsRequest, Schema, Timestamp, make_documented_field
from feedloom.server.state import StateDependency

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES, tags=["engine"])


class ReportRequest(Schema):
    surface: str = "home"
    by: GroupBy = "variant"
    start: Timestamp = None
    end: Timestamp = None
    experiment: Annotated[str | None, make_documented_field("By variant, it defaults to the latest page's.")] = None


@dataclass(frozen=True, kw_only=True)
class ReportRowResponse(ReportRow):
    group: str | int | None


@dataclass(frozen=True, kw_only=True)
class ReportResponse(Report):
    """A report whose `rows` are a list, because a JSON object's keys cannot be positions or null."""

    rows: list[ReportRowResponse]  # type: ignore[assignment]


@router.post("/report", response_model=ReportResponse)
async def get_report(state: StateDependency, body: ReportRequest | None = None) -> Response:
    """Return CTR and each event's rate by variant, source or position, with 95% confidence intervals."""
    report = await state.engine.get_report(**(body.to_arguments() if body else {}))
    return make_json_response(report.to_dict())


@router.post("/items/stats", response_model=dict[str, list[ItemStats | None]])
async def get_item_stats(body: ItemIdsRequest, state: StateDependency) -> Response:
    """Return, under `stats`, each item's served, impression and event counts, or null if it is unknown."""
    return make_json_response({"stats": await state.engine.get_item_stats(body.ids)})
