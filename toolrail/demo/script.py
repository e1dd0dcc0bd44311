"""A stand-in for a model. It makes two mistakes, and knows only what its requests tell it."""

import datetime
import json
from typing import Any

from toolrail.models.exchange import Request
from toolrail.testing import ScriptedModel, call


def request_for(day: datetime.date) -> str:
    """What the demo's traveller asks for."""
    return f"Book the cheapest flight from Oslo to Rome on {day}, and a hotel for 2 nights."


def scripted_model(day: datetime.date) -> ScriptedModel:
    """Answer `request_for(day)` as a careless model might."""
    return ScriptedModel(
        call("search_flights", origin="Oslo", destination="Rome", date=day.isoformat()),
        # The first mistake: the hotel before the flight.
        call("book_hotel", order_id="ORD-123456", hotel="Grand Hotel", nights=2),
        lambda request: call("book_flight", flight_no=_cheapest_flight(request)),
        # The second: an order id that no tool returned.
        lambda request: call(
            "book_hotel", order_id="ORD-123456", hotel=_cheapest_hotel(request), nights=2
        ),
        lambda request: call(
            "book_hotel",
            order_id=_result(request, "book_flight")["order_id"],
            hotel=_cheapest_hotel(request),
            nights=2,
        ),
        _confirm,
    )


def _cheapest_flight(request: Request) -> Any:
    return min(_result(request, "search_flights"), key=lambda f: f["price_eur"])["flight_no"]


def _cheapest_hotel(request: Request) -> Any:
    return min(_result(request, "search_hotels"), key=lambda hotel: hotel["night_eur"])["name"]


def _confirm(request: Request) -> str:
    return (
        "You are on flight {flight_no} to {destination}, with {nights} nights at {hotel}. "
        "Order {order_id} comes to {total_eur} EUR."
    ).format_map(_result(request, "book_hotel"))


def _result(request: Request, tool: str) -> Any:
    """Read what the latest call of a tool returned."""
    ids = [
        asked["id"]
        for message in request.messages
        for asked in message.get("tool_calls") or ()
        if asked["function"]["name"] == tool
    ]
    content = next(m["content"] for m in request.messages if m.get("tool_call_id") == ids[-1])
    # The engine may add a note after the result.
    return json.JSONDecoder().raw_decode(content)[0]
