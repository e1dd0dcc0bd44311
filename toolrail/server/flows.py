"""Routes about the server itself: its health, the caller, and the flows."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from toolrail import pictures
from toolrail.server import shapes
from toolrail.server.callers import RIGHTS
from toolrail.server.desk import At, Served
from toolrail.server.responses import Json
from toolrail.store.database import Database

public = APIRouter(tags=["Server"])
router = APIRouter(tags=["Server"])


class Svg(Response):
    """A picture."""

    media_type = "image/svg+xml"


@public.get("/healthz", response_model=shapes.Health)
async def health(request: Request) -> Json:
    """Whether the server and its database answer. It needs no key."""
    await request.app.state.service.performer.read(Database.revision)
    return Json({"status": "ok"})


@router.get("/me", response_model=shapes.Me)
async def get_caller(desk: At) -> Json:
    """Who the server takes you for."""
    return Json({"id": desk.caller.id, "rights": [r for r in RIGHTS if r in desk.caller.rights]})


@router.get("/flows", response_model=shapes.Flows)
async def list_flows(desk: At) -> Json:
    """The flows that are served."""
    examples = desk.service.examples
    listed = [{"name": name, "examples": examples.get(name, [])} for name in desk.performer.agents]
    return Json({"flows": listed})


@router.get("/flows/{flow}", response_model=dict[str, Any])
async def get_flow(agent: Served) -> Json:
    """A flow's tools, edges and guards, as `toolrail draw` writes them in JSON."""
    return Json(pictures.describe(agent.flow))


@router.get("/flows/{flow}/picture", response_class=Svg)
async def get_picture(
    desk: At, agent: Served, legend: Annotated[bool, Query(description="Draw the legend.")] = True
) -> Svg:
    """A flow as SVG."""
    drawn, key = desk.service.pictures, (agent.flow.name, legend)
    if key not in drawn:
        drawn[key] = await asyncio.to_thread(pictures.to_svg, agent.flow, legend=legend)
    return Svg(drawn[key])
