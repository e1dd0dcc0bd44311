"""Batches: one thread for each row of a file, in runs that can be interrupted and continued."""
