"""The OpenAPI document as a page. It has no script, and loads nothing from elsewhere."""

from importlib.resources import files
from typing import Any

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

router = APIRouter(include_in_schema=False)


def _source(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


@router.get("/docs")
async def page(request: Request) -> HTMLResponse:
    """Every route, with its parameters and bodies."""
    document: dict[str, Any] = request.app.openapi()
    template = jinja2.Environment(autoescape=True).from_string(_source("reference.html.jinja"))
    return HTMLResponse(template.render(document))


@router.get("/docs.css")
async def style() -> Response:
    """The page's look."""
    return Response(_source("reference.css"), media_type="text/css")
