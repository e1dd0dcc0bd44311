"""Turns a support ticket into data. The flow has no tools, only a typed result."""

from typing import Literal

from pydantic import BaseModel, Field

from toolrail import Flow


class Ticket(BaseModel):
    """The facts of one support ticket."""

    customer: str = Field(description="The first name of the person who wrote it.")
    order: int | None = Field(description="The order number, or null if it gives none.")
    topic: Literal["billing", "delivery", "damage", "login"]


tickets = Flow("tickets", instructions="Extract the facts of the support ticket.", output=Ticket)
