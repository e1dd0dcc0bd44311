"""The OpenAPI document as a page. It has no script, and loads nothing from elsewhere."""

from importlib.resources import files

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

router = APIRouter(include_in_schema=False)


def _source(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


@router.get("/docs")
async def page(request: Request) -> HTMLResponse:
    """Every route, with its parameters and bodies."""
    state = request.app.state
    # Anybody may load it at any rate, so it is made once.
    if not hasattr(state, "reference"):
        template = jinja2.Environment(autoescape=True).from_string(_source("reference.html.jinja"))
        state.reference = template.render(request.app.openapi())
    return HTMLResponse(state.reference)


@router.get("/docs.css")
async def style() -> Response:
    """The page's look."""
    return Response(_source("reference.css"), media_type="text/css")
