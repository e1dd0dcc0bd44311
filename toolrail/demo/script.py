"""A stand-in for a model. It makes two mistakes, and knows only what its requests tell it."""

import datetime
import json
from typing import Any

from toolrail.models.exchange import Request
from toolrail.testing import ScriptedModel, call


def requests_for(day: datetime.date) -> list[str]:
    """What the demo's travellers ask for: a short trip, and a dear one."""
    return [
        f"Book the cheapest flight from Oslo to {city} on {day}, and a hotel for {nights} nights."
        for city, nights in (("Rome", 2), ("Lisbon", 14))
    ]


def scripted_model(day: datetime.date) -> ScriptedModel:
    """Answer `requests_for(day)` in order, the first as a careless model might."""
    return ScriptedModel(
        call("search_flights", origin="Oslo", destination="Rome", date=day.isoformat()),
        # The first mistake: the hotel before the flight.
        call("book_hotel", order_id="ORD-123456", hotel="Grand Hotel", nights=2),
        lambda request: call("book_flight", flight_no=cheapest_flight(request)),
        # The second: an order id that no tool returned.
        lambda request: call(
            "book_hotel", order_id="ORD-123456", hotel=cheapest_hotel(request), nights=2
        ),
        lambda request: call(
            "book_hotel",
            order_id=latest_result(request, "book_flight")["order_id"],
            hotel=cheapest_hotel(request),
            nights=2,
        ),
        _confirm,
        call("search_flights", origin="Oslo", destination="Lisbon", date=day.isoformat()),
        lambda request: call("book_flight", flight_no=cheapest_flight(request)),
        lambda request: call("book_hotel", hotel=cheapest_hotel(request), nights=14),
        _confirm,
    )


def cheapest_flight(request: Request) -> Any:
    """The best buy of the latest search."""
    return min(latest_result(request, "search_flights"), key=lambda f: f["price_eur"])["flight_no"]


def cheapest_hotel(request: Request) -> Any:
    """The same, among hotels."""
    return min(latest_result(request, "search_hotels"), key=lambda hotel: hotel["night_eur"])[
        "name"
    ]


def _confirm(request: Request) -> str:
    if _ids(request, "cancel_flight"):
        return "The charge was turned down, so the hotel and the flight are cancelled."
    return (
        "You are on flight {flight_no} to {destination}, with {nights} nights at {hotel}. "
        "Order {order_id} is paid: {total_eur} EUR."
    ).format_map(latest_result(request, "book_hotel"))


def _ids(request: Request, tool: str) -> list[str]:
    return [
        asked["id"]
        for message in request.messages
        for asked in message.get("tool_calls") or ()
        if asked["function"]["name"] == tool
    ]


def latest_result(request: Request, tool: str) -> Any:
    """Read what the latest call of a tool returned."""
    ids = _ids(request, tool)
    content = next(m["content"] for m in request.messages if m.get("tool_call_id") == ids[-1])
    # The engine may add a note after the result.
    return json.JSONDecoder().raw_decode(content)[0]
