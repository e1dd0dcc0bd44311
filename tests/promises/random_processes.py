"""Random shops with items, fallbacks, waits, sub-flows and typed results, and their own books.

The tools check the rules against those books, and share no code with the engine.
"""

import asyncio
import json
import random
import uuid
from collections import Counter
from dataclasses import dataclass, field

from loopback import request_problems
from pydantic import BaseModel

from toolrail import (
    ANY,
    CONTEXT,
    END,
    START,
    Approve,
    Before,
    Check,
    Flow,
    Force,
    ModelError,
    ToolContext,
    ToolError,
    Undo,
    Wait,
    tool,
)
from toolrail.models.exchange import Completion, RawCall

ANNA, BEN, STAFF = (uuid.UUID(int=n) for n in (1, 2, 3))
ORDER = {"order": "order"}
LIVE = ("open", "done")


class Summary(BaseModel):
    total: int


class Scope(BaseModel):
    customer: str | None = None


@dataclass
class Effect:
    """One start of a side effect. It is `open` until it is known to be `done` or to be `none`."""

    tool: str
    subject: str
    result: dict
    state: str = "open"


@dataclass
class Books:
    rng: random.Random
    effects: dict = field(default_factory=dict)
    orders: dict = field(default_factory=dict)
    approved: set = field(default_factory=set)
    notes: Counter = field(default_factory=Counter)
    seen: Counter = field(default_factory=Counter)
    broken: list = field(default_factory=list)
    requests: int = 0
    calm: bool = False
    task: asyncio.Task | None = None

    def require(self, condition, promise):
        # An exception in a tool would only be that call's outcome.
        if not condition:
            self.broken.append(promise)

    def states(self, subject, *tools):
        mine = (e for e in self.effects.values() if e.subject == subject and e.tool in tools)
        return [effect.state for effect in mine]

    def chance(self, odds):
        return not self.calm and self.rng.random() < odds

    async def maybe_cancel(self, odds):
        if self.chance(odds):
            self.task.cancel()
            await asyncio.sleep(60)

    def reconcile(self, call, history):
        effect = self.effects.get(call.id)
        if effect is None or effect.state == "none":
            raise ToolError("No trace of it.")
        return effect.result if effect.state == "done" else None


class Shop:
    """One flow, which may have another below it."""

    def __init__(self, books, depth):
        self.books, self.name, rng = books, f"shop{depth}", books.rng
        self.gated = [name for name in ("reserve", "confirm", "charge") if rng.random() < 0.25]
        self.whole = rng.random() < 0.5
        self.below = Shop(books, depth + 1) if rng.random() < (0.7, 0.3, 0)[depth] else None
        hook = books.reconcile if rng.random() < 0.3 else None
        effects = [self.reserve, self.release, self.confirm, self.charge, self.invoice]
        tools = [tool(self.read, read_only=True), self.note]
        tools += [tool(one, reconcile=hook) for one in effects]
        if self.below:
            tools.append(self.below.flow.as_tool(handover=rng.random() < 0.5))
        guards = [Approve(name, expires_after=rng.choice([None, 1000])) for name in self.gated]
        guards.append(Check("reserve", lambda call, _: "No." if "!" in call.args["sku"] else None))
        output = Summary if rng.random() < 0.3 else None
        edges = list(self.edges(rng))
        self.flow = Flow(
            self.name, tools=tools, edges=edges, guards=guards, output=output, max_rounds=5
        )

    def edges(self, rng):
        yield Before(CONTEXT, ANY, bind={"customer": "who", "scope.customer": "who"})
        items = {"sku": "skus[*]"}
        yield Force("read", "reserve", bind=items, each=True, concurrency=rng.choice([1, 3]))
        yield Force("read", "confirm", bind=ORDER)
        if rng.random() < 0.5:
            yield Force("confirm", "charge", bind=ORDER, may_ask=rng.random() < 0.5)
        else:
            yield Before("confirm", "charge", bind=ORDER, consume=True)
        yield Force("charge", "invoice", on="failure", bind=ORDER, may_ask=rng.random() < 0.2)
        yield Before("reserve", "release", bind={"sku": "sku"}, consume=True)
        failing = ["confirm", "charge", *["reserve"] * self.whole]
        yield Undo("reserve", "release", bind={"sku": "sku"}, if_fails=failing)
        if rng.random() < 0.3:
            yield Before(["charge", "invoice"], END, may_ask=True, within="turn")
        if self.below and rng.random() < 0.4:
            yield Force(START, self.below.name, may_ask=rng.random() < 0.5)

    def read(self):
        books = self.books
        order = f"K{len(books.orders)}"
        marks = books.rng.choices(["", "!"], [9, 1], k=books.rng.randint(0, 4))
        books.orders[order] = [f"{order}-{n}{mark}" for n, mark in enumerate(marks)]
        return {"order": order, "skus": books.orders[order]}

    def note(self, ctx: ToolContext, scope: Scope | None = None):
        self.for_caller(scope and scope.customer)
        self.books.notes[self.name, scope and scope.customer] += 1
        self.books.require(max(self.books.notes.values()) == 1, "a note is repeated")

    async def reserve(self, sku: str, customer: str, ctx: ToolContext):
        books, order = self.books, sku.partition("-")[0]
        self.for_caller(customer)
        books.require(sku in books.orders.get(order, ()) and "!" not in sku, "a wrong item")
        books.require(not books.states(order, "confirm"), "an item runs after the step after")
        return await self.effect("reserve", sku, ctx, {"sku": sku, "for": customer})

    async def release(self, sku: str, ctx: ToolContext):
        self.books.require("done" in self.books.states(sku, "reserve"), "nothing to undo")
        return await self.effect("release", sku, ctx, {})

    async def confirm(self, order: str, ctx: ToolContext):
        items = [self.books.states(sku, "reserve") for sku in self.books.orders[order]]
        self.books.require(all("open" not in one for one in items), "an item is unfinished")
        self.books.require(all("done" in one for one in items) or not self.whole, "not all items")
        return await self.effect("confirm", order, ctx, {"order": order})

    async def charge(self, order: str, ctx: ToolContext, customer: str | None = None):
        self.for_caller(customer)
        self.books.require("done" in self.books.states(order, "confirm"), "an early charge")
        return await self.effect("charge", order, ctx, {}, "invoice")

    async def invoice(self, order: str, ctx: ToolContext):
        self.books.require(self.books.states(order, "confirm"), "an early fallback")
        return await self.effect("invoice", order, ctx, {}, "charge")

    def for_caller(self, customer):
        self.books.require(customer in (str(ANNA), str(BEN)), f"a call for {customer}")

    async def effect(self, name, subject, ctx, result, *rivals):
        books = self.books
        books.require(ctx.call_id not in books.effects, f"one call of {name} runs twice")
        books.require(set(LIVE).isdisjoint(books.states(subject, name, *rivals)), f"{name} again")
        books.require(name not in self.gated or ctx.call_id in books.approved, "no approval")
        effect = books.effects[ctx.call_id] = Effect(name, subject, result)
        books.seen[name] += 1
        if books.chance(0.12):
            return Wait(expires_after=books.rng.choice([None, 1000]))
        effect.state = "none" if books.chance(0.5 if name == "charge" else 0.15) else "done"
        await books.maybe_cancel(0.03)
        if books.chance(0.06):
            raise ConnectionError("The line dropped.")
        if effect.state == "none":
            raise ToolError("It did not work.", final=books.chance(0.7))
        return result


class WaywardModel:
    """Mostly takes what is on offer, and otherwise does anything, or fails."""

    max_tokens = None

    def __init__(self, books):
        self.books, self.rng = books, books.rng

    async def aclose(self):
        pass

    async def complete(self, request, on_text=None):
        books, rng = self.books, self.rng
        books.requests += 1
        assert books.requests < 500, "the turn does not end"
        body = {"messages": request.messages} | ({"tools": request.tools} if request.tools else {})
        assert request_problems(body) == []
        assert request.tools or not request.force
        if request.purpose == "summary":
            books.seen["summary"] += 1
            return Completion(text="Some orders.")
        await books.maybe_cancel(0.02)
        if books.chance(0.03):
            raise ModelError("The server is down.")
        offered = {t["function"]["name"]: t["function"]["parameters"] for t in request.tools}
        if books.calm or rng.random() < (0.1 if request.force else 0.3):
            return Completion(text=rng.choice(["Done.", "Which one?", '{"total": 1}']))
        return Completion(calls=tuple(self.call(offered) for _ in range(rng.choice([1, 1, 2, 3]))))

    def call(self, offered):
        books, rng = self.books, self.rng
        names = ["read", "note", "reserve", "confirm", "charge", "invoice", "shop1", "final_result"]
        keen = [*offered, *(name for name in offered if name.startswith("shop"))]
        name = rng.choice(keen if keen and rng.random() < 0.75 else names)
        order = rng.choice([*books.orders][-3:] or ["K0"])
        args = {}
        if name in ("confirm", "charge", "invoice"):
            shown = offered.get(name, {}).get("properties", {}).get("order", {}).get("enum")
            args["order"] = rng.choice(shown) if shown and rng.random() < 0.7 else order
        if name in ("reserve", "release"):
            args["sku"] = rng.choice(books.orders.get(order) or ["invented"])
        if name in ("reserve", "charge") and rng.random() < 0.3:
            args["customer"] = rng.choice([None, "null", "", str(STAFF)])
        if name == "note" and rng.random() < 0.7:
            args["scope"] = rng.choice([None, {}, "{}", {"customer": None}, {"customer": "x"}])
        if name == "final_result":
            args["total"] = rng.choice([1, 1, "many"])
        if "request" in offered.get(name, {}).get("properties", {}):
            args["request"] = rng.choice(["Do it.", "Do it now."])
        return RawCall(name, json.dumps(args))
