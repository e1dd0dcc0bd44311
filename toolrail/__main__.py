"""`python -m toolrail` is the `toolrail` command."""

from toolrail.cli import main

if __name__ == "__main__":
    main()
