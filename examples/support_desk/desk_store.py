"""The shop behind the desk: orders, stock and a ledger of what was refunded or exchanged."""

import sqlite3
from contextlib import closing, contextmanager

from toolrail import ToolError

PATH = "shop.db"

SETUP = """
CREATE TABLE orders (order_id TEXT PRIMARY KEY, customer_id, item, size, price_eur, days_old);
CREATE TABLE stock (item, size, left_over CHECK (left_over >= 0), PRIMARY KEY (item, size));
CREATE TABLE ledger (key TEXT PRIMARY KEY, order_id TEXT UNIQUE, kind, refunded_eur, new_size);
INSERT INTO orders VALUES
    ('K1', 'anna', 'rain jacket', 'M', 180, 6), ('K2', 'anna', 'wool socks', 'S', 15, 12),
    ('K3', 'anna', 'sun hat', 'M', 25, 75), ('K4', 'ben', 'rain jacket', 'S', 180, 3);
INSERT INTO stock VALUES
    ('rain jacket', 'L', 1), ('rain jacket', 'XL', 0),
    ('wool socks', 'M', 8), ('wool socks', 'L', 5);
"""


@contextmanager
def transaction():
    """One writer at a time. The first one stocks the shop."""
    with closing(sqlite3.connect(PATH, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in SETUP.split(";"):
                db.execute(statement)
        yield db


def rows(query, *values):
    with transaction() as db:
        return [dict(row) for row in db.execute(query, values)]


def orders(customer_id):
    query = """SELECT order_id, item, size, price_eur, days_old, kind AS settled_by
        FROM orders LEFT JOIN ledger USING (order_id) WHERE customer_id = ?"""
    return rows(query, customer_id)


def sizes(order_id):
    query = "SELECT s.size FROM stock s JOIN orders USING (item) WHERE order_id = ? AND left_over"
    return [row["size"] for row in rows(query, order_id)]


def settle(key, customer_id, order_id, *, new_size=None):
    """Refund an order, or exchange it for `new_size`. The same key again changes nothing."""
    with transaction() as db:
        query = "SELECT * FROM orders WHERE order_id = ? AND customer_id = ?"
        order = db.execute(query, (order_id, customer_id)).fetchone()
        if order is None:
            raise ToolError(f"The customer has no order {order_id}.", final=True)
        earlier = db.execute("SELECT * FROM ledger WHERE order_id = ?", (order_id,)).fetchone()
        if earlier and earlier["key"] != key:
            raise ToolError(f"{order_id} has had its {earlier['kind']} already.", final=True)
        if not earlier:
            if new_size:
                take = "UPDATE stock SET left_over = left_over - 1 WHERE item = ? AND size = ?"
                if not db.execute(take + " AND left_over", (order["item"], new_size)).rowcount:
                    raise ToolError(f"Size {new_size} has just sold out.")
            entry = ("exchange", 0, new_size) if new_size else ("refund", order["price_eur"], None)
            db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?)", (key, order_id, *entry))
        query = "SELECT order_id, kind, refunded_eur, new_size FROM ledger WHERE key = ?"
        return dict(db.execute(query, (key,)).fetchone())


def ledger():
    return rows("SELECT order_id, kind, refunded_eur, new_size FROM ledger ORDER BY rowid")
