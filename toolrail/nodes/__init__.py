"""The nodes of a flow's graph, and the steps of a turn that they share."""
