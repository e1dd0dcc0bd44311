"""A flow as a LangGraph graph, and what it takes to run that graph on a thread."""
