"""The airline's tools. They have signatures but no service behind them, as an audit runs none."""

import datetime
from typing import Literal

from pydantic import BaseModel

from toolrail import ToolError, tool

Cabin = Literal["basic_economy", "economy", "business"]


class Flight(BaseModel):
    flight_number: str
    date: datetime.date


class Passenger(BaseModel):
    first_name: str
    last_name: str
    dob: datetime.date


class Payment(BaseModel):
    payment_id: str
    amount: float


def is_error(result):
    return isinstance(result, str) and result.startswith("Error")


def service():
    """Stands where a call of the airline's own system would go."""
    raise ToolError("This example has no airline behind it.", final=True)


reads = tool(read_only=True, failed_if=is_error)
writes = tool(failed_if=is_error)


@reads
def get_user_details(user_id: str):
    """Read a customer's profile: membership, payment methods and reservation ids."""
    return service()


@reads
def get_reservation_details(reservation_id: str):
    """Read a reservation: flights, cabin, passengers, bags, insurance and payments."""
    return service()


@reads
def list_all_airports():
    """List the airports that the airline serves, by code."""
    return service()


@reads
def search_direct_flight(origin: str, destination: str, date: datetime.date):
    """Find non-stop flights between two airport codes, with seats and prices."""
    return service()


@reads
def search_onestop_flight(origin: str, destination: str, date: datetime.date):
    """Find pairs of connecting flights between two airport codes, with seats and prices."""
    return service()


@reads
def calculate(expression: str):
    """Work out an arithmetic expression."""
    return service()


@reads
def think(thought: str):
    """Note your reasoning. It changes nothing, and the customer doesn't see it."""
    return ""


@writes
def book_reservation(
    user_id: str,
    origin: str,
    destination: str,
    flight_type: Literal["one_way", "round_trip"],
    cabin: Cabin,
    flights: list[Flight],
    passengers: list[Passenger],
    payment_methods: list[Payment],
    total_baggages: int,
    nonfree_baggages: int,
    insurance: Literal["yes", "no"],
):
    """Book a trip. The payments must add up to its price."""
    return service()


@writes
def update_reservation_flights(
    reservation_id: str, cabin: Cabin, flights: list[Flight], payment_id: str
):
    """Change a reservation's flights or cabin. List every flight, those that stay included."""
    return service()


@writes
def update_reservation_baggages(
    reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str
):
    """Set a reservation's checked bags, and how many of them are paid for."""
    return service()


@writes
def update_reservation_passengers(reservation_id: str, passengers: list[Passenger]):
    """Replace the details of a reservation's passengers."""
    return service()


@writes
def cancel_reservation(reservation_id: str):
    """Cancel a whole reservation, and refund it to the way it was paid."""
    return service()


@writes
def send_certificate(user_id: str, amount: float):
    """Give a customer a travel certificate, in dollars, for a cancelled or delayed flight."""
    return service()


@writes
def transfer_to_human_agents(summary: str):
    """Hand the customer to a person, when the request is beyond these tools."""
    return service()
