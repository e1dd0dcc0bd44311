"""The shop's order system, and its link to the couriers."""

import sqlite3
from contextlib import closing, contextmanager

from toolrail import ToolError

PATH = "orders.db"
UNSHIPPED, SHIPPED, CANCELLED = "待发货", "已发货", "已取消"

SETUP = f"""
CREATE TABLE IF NOT EXISTS orders (
    order_id TEXT PRIMARY KEY, user_id, item, yuan, status, address, waybill, last_scan);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT UNIQUE, yuan);
CREATE TABLE IF NOT EXISTS courier (waybill TEXT PRIMARY KEY, scan);
INSERT OR IGNORE INTO orders VALUES
    ('D1001', 'u1', '电饭煲', 399, '{UNSHIPPED}', '杭州市示例路 1 号', NULL, NULL),
    ('D1002', 'u1', '龙井茶', 128, '{SHIPPED}', '杭州市示例路 1 号', 'YD01', '已揽收'),
    ('D1003', 'u1', '台灯', 89, '{SHIPPED}', '杭州市示例路 1 号', 'YD02', '已离开苏州分拨中心'),
    ('D2001', 'u2', '耳机', 259, '{UNSHIPPED}', '成都市示例街 2 号', NULL, NULL);
INSERT OR IGNORE INTO courier VALUES ('YD01', '派送中，预计今天送达');
"""


@contextmanager
def system():
    with closing(sqlite3.connect(PATH, timeout=30)) as db, db:
        db.executescript(SETUP)
        db.row_factory = sqlite3.Row
        yield db


def orders(user_id):
    with system() as db:
        query = "SELECT order_id, item, yuan, status, address FROM orders WHERE user_id = ?"
        return [dict(row) for row in db.execute(query, (user_id,))]


def ask_courier(order_id):
    """The courier's latest scan, which is then kept. The courier doesn't know waybill YD02."""
    with system() as db:
        query = "SELECT scan FROM courier JOIN orders USING (waybill) WHERE order_id = ?"
        found = db.execute(query, (order_id,)).fetchone()
        if found is None:
            raise ToolError("快递公司暂时查不到这个包裹。", final=True)
        db.execute("UPDATE orders SET last_scan = ? WHERE order_id = ?", (found["scan"], order_id))
        return found["scan"]


def last_scan(order_id):
    with system() as db:
        query = "SELECT coalesce(last_scan, status) FROM orders WHERE order_id = ?"
        return db.execute(query, (order_id,)).fetchone()[0]


def _change_unshipped(db, order_id, column, value):
    change = f"UPDATE orders SET {column} = ? WHERE order_id = ? AND status = ?"
    if not db.execute(change, (value, order_id, UNSHIPPED)).rowcount:
        raise ToolError(f"订单 {order_id} 已发货或已取消，不能再改动。", final=True)


def change_address(order_id, address):
    with system() as db:
        _change_unshipped(db, order_id, "address", address)


def cancel(key, order_id):
    """Cancel and refund in one transaction. The same key again changes nothing."""
    with system() as db:
        refunded = "SELECT order_id, yuan AS refunded_yuan FROM refunds WHERE key = ?"
        if not db.execute(refunded, (key,)).fetchone():
            _change_unshipped(db, order_id, "status", CANCELLED)
            refund = "INSERT INTO refunds SELECT ?, order_id, yuan FROM orders WHERE order_id = ?"
            db.execute(refund, (key, order_id))
        return dict(db.execute(refunded, (key,)).fetchone())


def refunds():
    with system() as db:
        return [tuple(row) for row in db.execute("SELECT order_id, yuan FROM refunds")]
