"""The company's books: claims, their lines, the managers' inbox and the payments."""

import sqlite3
from contextlib import closing, contextmanager

PATH = "books.db"
CAP_CENTS = {"meal": 40_00, "taxi": 60_00, "hotel": 150_00, "other": 25_00}

TABLES = """
CREATE TABLE IF NOT EXISTS claims (
    claim_id INTEGER PRIMARY KEY, key TEXT UNIQUE, employee_id, purpose, call_id,
    status DEFAULT 'open');
CREATE TABLE IF NOT EXISTS lines (
    line_id INTEGER PRIMARY KEY, claim_id, category, claimed_cents, allowed_cents DEFAULT 0);
CREATE TABLE IF NOT EXISTS payments (claim_id INTEGER PRIMARY KEY, employee_id, cents);
"""
ALLOWED = "(SELECT sum(allowed_cents) FROM lines WHERE lines.claim_id = claims.claim_id)"


@contextmanager
def books():
    with closing(sqlite3.connect(PATH, timeout=30)) as db, db:
        db.executescript(TABLES)
        yield db


def open_claim(key, employee_id, purpose, lines):
    """File lines of (category, cents). The same key again gives the same claim."""
    with books() as db:
        new = "INSERT OR IGNORE INTO claims (key, employee_id, purpose) VALUES (?, ?, ?)"
        made = db.execute(new, (key, employee_id, purpose)).rowcount
        [claim_id] = db.execute("SELECT claim_id FROM claims WHERE key = ?", (key,)).fetchone()
        if made:
            add = "INSERT INTO lines (claim_id, category, claimed_cents) VALUES (?, ?, ?)"
            db.executemany(add, [(claim_id, *line) for line in lines])
        filed = db.execute("SELECT line_id FROM lines WHERE claim_id = ?", (claim_id,))
        return {"claim_id": claim_id, "line_ids": [line_id for [line_id] in filed]}


def apply_cap(line_id):
    with books() as db:
        query = "SELECT category, claimed_cents FROM lines WHERE line_id = ?"
        category, claimed = db.execute(query, (line_id,)).fetchone()
        allowed = min(claimed, CAP_CENTS[category])
        db.execute("UPDATE lines SET allowed_cents = ? WHERE line_id = ?", (allowed, line_id))
        return {"category": category, "claimed_eur": claimed / 100, "allowed_eur": allowed / 100}


def send_to_manager(claim_id, call_id):
    with books() as db:
        change = "UPDATE claims SET status = 'with manager', call_id = ? WHERE claim_id = ?"
        db.execute(change, (call_id, claim_id))


def inbox():
    """The claims that wait, by their number."""
    with books() as db:
        db.row_factory = sqlite3.Row
        query = f"""SELECT claim_id, call_id, employee_id, purpose, {ALLOWED} / 100.0 AS eur
            FROM claims WHERE status = 'with manager'"""
        return {row["claim_id"]: dict(row) for row in db.execute(query)}


def pay(claim_id):
    """Pay what the caps allow. A claim has one payment, however often this is called."""
    with books() as db:
        owed = f"SELECT claim_id, employee_id, {ALLOWED} FROM claims WHERE claim_id = ?"
        db.execute(f"INSERT OR IGNORE INTO payments {owed}", (claim_id,))
        db.execute("UPDATE claims SET status = 'paid' WHERE claim_id = ?", (claim_id,))
        [cents] = db.execute(
            "SELECT cents FROM payments WHERE claim_id = ?", (claim_id,)
        ).fetchone()
        return {"claim_id": claim_id, "paid_eur": cents / 100}


def close(claim_id):
    with books() as db:
        db.execute("UPDATE claims SET status = 'closed' WHERE claim_id = ?", (claim_id,))
        return {"claim_id": claim_id, "paid_eur": 0}


def statement():
    """Each claim as (number, employee, status, cents paid)."""
    with books() as db:
        query = """SELECT claim_id, claims.employee_id, status, coalesce(cents, 0)
            FROM claims LEFT JOIN payments USING (claim_id) ORDER BY claim_id"""
        return db.execute(query).fetchall()
