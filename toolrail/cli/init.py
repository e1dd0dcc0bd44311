"""`init`: a small project that runs at once, to build on."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.terminal import Terminal, plain
from toolrail.errors import UsageError

# The suffix keeps git, linters and test runners from taking the files as this package's own.
_TEMPLATE, _SUFFIX = Path(__file__).with_name("template"), ".tmpl"
_NEXT = ("python demo.py", "toolrail check graphs.refunds", "pytest")


def init(
    cli: typer.Context,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where to write it. It is made if need be.")
    ] = Path(),
    *,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Write a small project that runs with no model or key. Nothing is overwritten."""
    terminal = Terminal.of(cli)
    sources = {
        source.relative_to(_TEMPLATE).as_posix().removesuffix(_SUFFIX): source
        for source in sorted(_TEMPLATE.rglob(f"*{_SUFFIX}"))
    }
    written: list[str] = []
    try:
        _check_room(folder, {name.partition("/")[0] for name in sources if "/" in name})
        for name, source in sources.items():
            if _create(folder / name, source.read_bytes()):
                written.append(name)
                terminal.out.print(Text("wrote", "green"), plain(name))
            else:
                terminal.out.print(Text("kept ", "yellow"), plain(f"{name}, which was there"))
    except OSError as error:
        raise UsageError(f"Can't write {error.filename or folder}: {error.strerror}.") from error
    move = [] if folder.samefile(".") else [f"cd {shlex.quote(str(folder))}"]
    terminal.out.print(Text("\nNext:", "bold"))
    for command in (*move, *_NEXT):
        terminal.out.print(plain(f"  {command}"), soft_wrap=True)
    kept = [name for name in sources if name not in written]
    terminal.json({"folder": str(folder.absolute()), "written": written, "kept": kept})
    return ExitCode.DONE


def _check_room(folder: Path, packages: set[str]) -> None:
    for path in (folder, *(folder / name for name in sorted(packages))):
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a folder. Choose another: toolrail init DIR.")
    for name in sorted(packages):
        if (module := folder / f"{name}.py").exists():
            raise UsageError(
                f"The project's {name}/ would hide {module} from Python. "
                "Choose another folder: toolrail init DIR."
            )


def _create(path: Path, content: bytes) -> bool:
    """Write a file unless anything has its name, even a link that leads nowhere."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True
