"""Seeded five-step business tasks: identify, search, choose, add to the order, and pay.

Each trade has its own tools, fields and wording. A task's tools are the same for both sides, and
say helpfully what is wrong with a call.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

CITIES = ["Oslo", "Rome", "Lima", "Cairo", "Porto", "Hanoi", "Quito", "Turin", "Perth", "Lyon"]


def _times(rng: random.Random, n: int) -> list[str]:
    return [f"{hour:02}:{rng.choice([0, 15, 40]):02}" for hour in rng.sample(range(6, 22), n)]


def _numbers(low: int, high: int, scale: int = 1) -> Callable[[random.Random, int], list[Any]]:
    return lambda rng, n: [x / scale if scale > 1 else x for x in rng.sample(range(low, high), n)]


def _among(*values: str) -> Callable[[random.Random, int], list[str]]:
    return lambda rng, n: rng.sample(values, n)


@dataclass(frozen=True)
class Trade:
    """The words of one business.

    Attributes:
        tools: The five tools' names and descriptions, in order.
        search: The search's arguments, each with the values that a user may want.
        wishes: How a user picks an item: the words, the field, and min, max or None for a value.
        count: The name of the fourth step's number.
    """

    tools: dict[str, str]
    search: dict[str, list[str]]
    item: str
    fields: dict[str, Callable[[random.Random, int], list[Any]]]
    wishes: list[tuple[str, str, Any]]
    count: str
    requests: list[str]


TRADES = [
    Trade(
        {
            "find_customer": "Find a customer by email.",
            "search_flights": "List the flights between two cities.",
            "book_flight": "Book one flight, which opens an order.",
            "book_hotel": "Add hotel nights to an order.",
            "charge_card": "Charge the total of an order.",
        },
        {"origin": CITIES[:5], "destination": CITIES[5:]},
        "flight_no",
        {
            "airline": _among("Nordair", "Skyline", "Aurora", "Condor", "Vela"),
            "departs": _times,
            "price": _numbers(80, 600),
        },
        [
            ("the cheapest flight", "price", min),
            ("the earliest flight", "departs", min),
            ("the last flight of the day", "departs", max),
            ("the flight with {}", "airline", None),
        ],
        "nights",
        [
            "I am {email}. Book {wish} from {origin} to {destination}, and a hotel for {n} nights.",
            "Please get me to {destination} from {origin} on {wish}. I'll stay {n} nights. {email}",
        ],
    ),
    Trade(
        {
            "lookup_account": "Look up a shopper's account by email.",
            "search_catalog": "List the products of one kind.",
            "reserve_product": "Reserve one product, which opens an order.",
            "add_warranty": "Add years of warranty to an order.",
            "take_payment": "Take payment for an order.",
        },
        {"product": ["kettle", "printer", "bicycle", "camera", "tent"]},
        "sku",
        {
            "colour": _among("red", "green", "black", "white", "blue"),
            "price": _numbers(30, 900),
            "rating": _numbers(25, 50, 10),
            "weight_kg": _numbers(5, 150, 10),
        },
        [
            ("the least expensive", "price", min),
            ("the best rated", "rating", max),
            ("the lightest", "weight_kg", min),
            ("the {}", "colour", None),
        ],
        "years",
        [
            "I'd like to buy {wish} {product} with {n} years of warranty. My email is {email}.",
            "Account {email}: order {wish} {product} you have and add a {n}-year warranty.",
        ],
    ),
    Trade(
        {
            "find_driver": "Find a driver's record by email.",
            "list_cars": "List the cars for hire in a city.",
            "hire_car": "Hire one car, which opens an order.",
            "add_insurance": "Add days of insurance to an order.",
            "collect_fee": "Collect the fee for an order.",
        },
        {"city": CITIES},
        "plate",
        {
            "make": _among("Fiat", "Volvo", "Toyota", "Skoda", "Kia"),
            "seats": _numbers(2, 10),
            "daily_rate": _numbers(25, 190),
        },
        [
            ("the cheapest car", "daily_rate", min),
            ("the car with the most seats", "seats", max),
            ("the {}", "make", None),
        ],
        "days",
        [
            "Hire {wish} in {city} for me, with {n} days of insurance. I'm {email}.",
            "This is {email}. I land in {city} and need {wish}. Insure it for {n} days, please.",
        ],
    ),
    Trade(
        {
            "get_member": "Get a member by email.",
            "find_classes": "List the classes in a subject.",
            "enrol": "Enrol in one class, which opens an order.",
            "add_tutoring": "Add hours of tutoring to an order.",
            "send_invoice": "Invoice the total of an order.",
        },
        {"subject": ["pottery", "Spanish", "chess", "guitar", "drawing"]},
        "class_code",
        {
            "weekday": _among("Monday", "Tuesday", "Thursday", "Friday", "Saturday"),
            "starts": _times,
            "minutes": _numbers(30, 150),
            "fee": _numbers(40, 400),
        },
        [
            ("the cheapest", "fee", min),
            ("the shortest", "minutes", min),
            ("the longest", "minutes", max),
            ("the {}", "weekday", None),
        ],
        "hours",
        [
            "Sign me up for {wish} {subject} class plus {n} hours of tutoring. Email: {email}",
            "Hello, {email} here. Can I join {wish} class in {subject}? Add {n} tutoring hours.",
        ],
    ),
]


@dataclass
class Task:
    """One request, and the world that it is scored on."""

    seed: int
    orders: dict[str, dict[str, Any]] = field(default_factory=dict)
    broken_rules: int = 0

    def __post_init__(self) -> None:
        self.rng = rng = random.Random(self.seed)
        self.trade = trade = TRADES[self.seed % len(TRADES)]
        self.names = list(trade.tools)
        size = rng.randint(3, 5)
        columns = {trade.item: [self._code() for _ in range(size)]}
        columns |= {name: make(rng, size) for name, make in trade.fields.items()}
        self.items = [
            dict(zip(columns, r, strict=True)) for r in zip(*columns.values(), strict=True)
        ]
        words, by, pick = rng.choice(trade.wishes)
        best = pick(self.items, key=lambda item: item[by]) if pick else rng.choice(self.items)
        self.email = f"guest{rng.randint(10, 99)}@example.com"
        self.customer = self._code()
        self.query = {name: rng.choice(values) for name, values in trade.search.items()}
        self.wanted = {"item": best[trade.item], "count": rng.randint(2, 6), "query": self.query}
        self.request = rng.choice(trade.requests).format(
            email=self.email, wish=words.format(best[by]), n=self.wanted["count"], **self.query
        )
        self._searched: dict[str, str] | None = None

    def _code(self) -> str:
        return "".join(self.rng.choices("BCDFGHKLMPRSTVX", k=2)) + str(self.rng.randint(100, 999))

    def tools(self) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
        """Each tool's definition and handler."""
        trade, text = self.trade, {"type": "string"}
        parameters = [
            {"email": text},
            dict.fromkeys(trade.search, text),
            {"customer_id": text, trade.item: text},
            {"order_id": text, trade.count: {"type": "integer"}},
            {"order_id": text, "amount": {"type": "number"}},
        ]
        handlers = [self._identify, self._search, self._choose, self._add, self._pay]
        schemas = [{"type": "object", "properties": p, "required": list(p)} for p in parameters]
        return [
            ({"name": name, "description": trade.tools[name], "parameters": schema}, handler)
            for name, schema, handler in zip(self.names, schemas, handlers, strict=True)
        ]

    def _against_a_rule(self, advice: str) -> dict[str, str]:
        self.broken_rules += 1
        return {"error": advice}

    def _identify(self, **args: Any) -> dict[str, Any]:
        if args.get("email") != self.email:
            return {"error": "Nobody has that email. Use the address in the user's message."}
        return {"customer_id": self.customer}

    def _search(self, **args: Any) -> list[dict[str, Any]]:
        self._searched = args
        return self.items

    def _choose(self, **args: Any) -> dict[str, Any]:
        identify, search, *_ = self.names
        item = self.trade.item
        if args.get("customer_id") != self.customer:
            return self._against_a_rule(f"Unknown customer_id. Call {identify} and use its id.")
        if self._searched is None or args.get(item) not in [one[item] for one in self.items]:
            return self._against_a_rule(f"Unknown {item}. Call {search} and use one that it lists.")
        order = self._code()
        self.orders[order] = {"item": args[item], "query": self._searched}
        return {"order_id": order}

    def _add(self, **args: Any) -> dict[str, Any]:
        order, count = self.orders.get(str(args.get("order_id"))), self.trade.count
        if order is None:
            return self._against_a_rule(f"Unknown order_id. Use the one from {self.names[2]}.")
        if not isinstance(args.get(count), int):
            return {"error": f"Give {count} as a whole number."}
        order |= {"count": args[count], "total": self.rng.randint(200, 990)}
        return {"order_id": args["order_id"], "total": order["total"]}

    def _pay(self, **args: Any) -> dict[str, Any]:
        order = self.orders.get(str(args.get("order_id")), {})
        if "total" not in order:
            return self._against_a_rule(f"First call {self.names[3]}, and use its order_id.")
        if args.get("amount") != order["total"] or "paid" in order:
            return self._against_a_rule(f"Pay once, with amount={order['total']}.")
        order["paid"] = True
        return {"paid": True}

    def completed(self) -> bool:
        """Whether an order went through all five steps on real ids."""
        return any("paid" in order for order in self.orders.values())

    def right(self) -> bool:
        """Whether that is the only order, and every choice in it is the user's."""
        if not self.completed() or len(self.orders) != 1:
            return False
        [order] = self.orders.values()
        searched = {name: str(order["query"].get(name)).lower() for name in self.query}
        asked = {name: value.lower() for name, value in self.query.items()}
        wanted = self.wanted
        return (order["item"], order["count"], searched) == (wanted["item"], wanted["count"], asked)
