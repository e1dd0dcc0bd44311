"""A small travel agency whose tools record what really ran."""

from toolrail import START, Before, Flow, Force, ToolError, Undo, tool


class Agency:
    def __init__(self):
        self.ran = []
        self.faults = {}
        self.flights = ["F1", "F2"]
        self.orders = 0
        self.tools = [
            tool(self.find_customer, read_only=True),
            tool(self.search, read_only=True),
            self.book_flight,
            self.book_hotel,
            self.charge,
            self.cancel_flight,
            self.cancel_hotel,
        ]

    def _run(self, name, *args):
        self.ran.append((name, *args))
        if faults := self.faults.get(name):
            raise faults.pop(0)

    def find_customer(self, email: str):
        self._run("find_customer", email)
        return {"id": "C1"}

    def search(self, city: str):
        self._run("search", city)
        return [{"no": no, "price": 100 * int(no[1:])} for no in self.flights]

    def book_flight(self, no: str):
        self._run("book_flight", no)
        self.orders += 1
        return {"order_id": f"O{self.orders}"}

    def book_hotel(self, order_id: str, nights: int):
        self._run("book_hotel", order_id, nights)
        return {"order_id": order_id, "total": 100 * nights}

    def charge(self, order_id: str, amount: float):
        self._run("charge", order_id, amount)
        return {"receipt": f"R-{order_id}"}

    def cancel_flight(self, order_id: str):
        self._run("cancel_flight", order_id)
        return "cancelled"

    def cancel_hotel(self, order_id: str):
        self._run("cancel_hotel", order_id)
        return "cancelled"

    def names(self):
        return [name for name, *_ in self.ran]

    def flow(self, *edges, guards=(), **options):
        return Flow("trip", tools=self.tools, edges=edges, guards=guards, **options)

    def trip(self, *guards, **options):
        return self.flow(*TRIP, guards=guards, **options)


ORDER = {"order_id": "order_id"}
IDENTIFY = Force(START, "find_customer", may_ask=True)
HOTEL = Before("book_flight", "book_hotel", bind=ORDER, consume=True)
CHARGE = Force("book_hotel", "charge", bind=ORDER | {"amount": "total"})
TRIP = [
    HOTEL,
    CHARGE,
    Undo("book_flight", "cancel_flight", bind=ORDER, if_fails=["book_hotel", "charge"]),
    Undo("book_hotel", "cancel_hotel", bind=ORDER, if_fails="charge"),
]


def declined():
    return ToolError("Card declined.", final=True)


def outcomes(calls):
    return [(call.tool, call.status) for call in calls]


def offered(request):
    return {t["function"]["name"]: t["function"]["parameters"] for t in request.tools}
