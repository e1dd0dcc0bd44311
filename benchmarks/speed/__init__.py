"""Measures Toolrail's cost beside its peers. docs/performance.md explains the method."""
