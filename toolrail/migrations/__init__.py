"""Alembic revisions of the schema. A released revision never changes."""
