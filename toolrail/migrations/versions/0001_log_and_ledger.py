"""Create the log, the ledger, the checkpoints, and a server's operations and events."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _key(name: str, kind: Any) -> "sa.Column[Any]":
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _required(**kinds: Any) -> "list[sa.Column[Any]]":
    return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    """Create every table."""
    _threads()
    _ledger()
    _checkpoints()
    _serving()


def _threads() -> None:
    op.create_table(
        "toolrail_threads",
        sa.Column("pk", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *_required(id=sa.Text, flow=sa.Text, status=sa.Text, turns=sa.Integer),
        *_required(created=sa.Double, updated=sa.Double),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.Double),
        *_required(version=sa.BigInteger, state=sa.Text),
        sa.Column("parent", sa.BigInteger),
        sa.Column("owner", sa.Text),
        sqlite_autoincrement=True,
    )
    op.create_index("toolrail_threads_id", "toolrail_threads", ["id"], unique=True)
    for column in ("parent", "owner"):
        op.create_index(f"toolrail_threads_{column}", "toolrail_threads", [column])
    op.create_table(
        "toolrail_turns",
        _key("thread", sa.BigInteger),
        _key("number", sa.Integer),
        sa.Column("message_id", sa.Text),
        *_required(data=sa.Text),
    )
    op.create_index(
        "toolrail_turns_message_id",
        "toolrail_turns",
        ["thread", "message_id"],
        unique=True,
        **_where("message_id IS NOT NULL"),
    )
    op.create_table(
        "toolrail_messages",
        _key("thread", sa.BigInteger),
        _key("seq", sa.Integer),
        *_required(turn=sa.Integer),
        sa.Column("call", sa.Integer),
        *_required(body=sa.Text),
    )
    op.create_table(
        "toolrail_summaries",
        _key("thread", sa.BigInteger),
        _key("upto", sa.Integer),
        *_required(body=sa.Text),
    )


def _ledger() -> None:
    op.create_table(
        "toolrail_calls",
        _key("thread", sa.BigInteger),
        _key("seq", sa.Integer),
        *_required(id=sa.Text, tool=sa.Text, status=sa.Text),
        sa.Column("expires_at", sa.Double),
        *_required(data=sa.Text),
    )
    op.create_index("toolrail_calls_id", "toolrail_calls", ["id"])
    op.create_index("toolrail_calls_tool", "toolrail_calls", ["thread", "tool", "status", "seq"])
    op.create_index(
        "toolrail_calls_waiting",
        "toolrail_calls",
        ["thread", "status"],
        **_where("status IN ('pending', 'unknown')"),
    )
    op.create_index(
        "toolrail_calls_due",
        "toolrail_calls",
        ["expires_at"],
        **_where("expires_at IS NOT NULL AND status = 'pending'"),
    )
    op.create_table(
        "toolrail_keys",
        _key("thread", sa.BigInteger),
        _key("key", sa.BigInteger),
        _key("seq", sa.Integer),
        sqlite_with_rowid=False,
    )


def _checkpoints() -> None:
    op.create_table(
        "toolrail_checkpoints",
        *(_key(name, sa.Text) for name in ("thread_id", "namespace", "id")),
        sa.Column("parent", sa.Text),
        *_required(type=sa.Text, body=sa.LargeBinary, meta=sa.Text),
    )
    op.create_table(
        "toolrail_checkpoint_writes",
        *(_key(name, sa.Text) for name in ("thread_id", "namespace", "checkpoint", "task")),
        _key("idx", sa.Integer),
        *_required(task_path=sa.Text, channel=sa.Text, type=sa.Text, body=sa.LargeBinary),
    )


def _serving() -> None:
    op.create_table(
        "toolrail_operations",
        _key("thread", sa.BigInteger),
        _key("id", sa.Text),
        *_required(seq=sa.BigInteger, status=sa.Text, attempts=sa.Integer),
        *_required(updated=sa.Double, data=sa.Text),
        sa.Column("holder", sa.Text),
        sa.Column("cancelled_at", sa.Double),
        sa.Column("outcome", sa.Text),
    )
    op.create_index("toolrail_operations_updated", "toolrail_operations", ["updated"])
    op.create_index(
        "toolrail_operations_unfinished",
        "toolrail_operations",
        ["thread", "seq"],
        **_where("outcome IS NULL"),
    )
    op.create_table("toolrail_feeds", _key("thread", sa.BigInteger), *_required(head=sa.BigInteger))
    op.create_table(
        "toolrail_events",
        _key("thread", sa.BigInteger),
        _key("seq", sa.BigInteger),
        *_required(created=sa.Double, batch=sa.BigInteger, data=sa.Text),
    )
    op.create_index("toolrail_events_created", "toolrail_events", ["created"])
    op.create_table(
        "toolrail_histories",
        _key("thread", sa.BigInteger),
        _key("digest", sa.Text),
        *_required(turn=sa.Integer),
    )
    op.create_index("toolrail_histories_digest", "toolrail_histories", ["digest"])
    op.create_table(
        "toolrail_buckets", _key("name", sa.Text), *_required(used=sa.Double, since=sa.Double)
    )
