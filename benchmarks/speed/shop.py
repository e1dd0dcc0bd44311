"""The instructions, tools and messages that every contender is given."""

INSTRUCTIONS = "You help the customers of a shop. Use the tools, and never invent data."


def question(number):
    """The user's message. The server takes its last 12 characters as the item."""
    return f"What can you tell me about item-{number:07d}"


def look_up(item: str) -> dict:
    """Describe an item and its offers."""
    note = "Ships from the central warehouse within two working days."
    offers = [
        {"sku": f"{item}-{n}", "price": 19.5 + n, "in_stock": True, "note": note} for n in range(8)
    ]
    return {"item": item, "offers": offers}


def place_order(item: str) -> dict:
    """Order an item."""
    return {"order_id": f"order-{item}", **look_up(item)}


def pay(order_id: str) -> dict:
    """Pay for an order."""
    return {"paid": order_id}
