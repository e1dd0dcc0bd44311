"""A flow's declaration, and the rules that follow from it. Nothing here does I/O."""
