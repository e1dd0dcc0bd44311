"""The log, the ledger and LangGraph's checkpoints, on SQLite or Postgres."""
