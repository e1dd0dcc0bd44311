"""The trip that `toolrail demo` books: an inventory, a flow over it and a script."""
