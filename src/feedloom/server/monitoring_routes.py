"""Health checks and the Prometheus endpoint. A route's `name` is its published OpenAPI operation id."""

from fastapi import APIRouter, Response

from feedloom.server.errors import ERROR_RESPONSES
from feedloom.server.metrics import CONTENT_TYPE
from feedloom.server.schemas import OkResponse
from feedloom.server.state import StateDependency

router = APIRouter(responses=ERROR_RESPONSES, tags=["operations"])


@router.get("/healthz", name="health")
async def check_liveness() -> OkResponse:
    """Liveness check. It does not query Redis, because restarting this server would not fix a Redis outage."""
    return OkResponse()


@router.get("/readyz", name="readiness")
async def check_readiness(state: StateDependency) -> OkResponse:
    """Readiness check. It succeeds if Redis responds and this worker has loaded the catalogue."""
    await state.engine.warm()
    return OkResponse()


@router.get("/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(state: StateDependency) -> Response:
    """Return the metrics in Prometheus's text exposition format."""
    return Response(state.metrics.render_text(), media_type=CONTENT_TYPE)
