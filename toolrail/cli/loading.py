"""Finding the flow that a command line names."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from toolrail.errors import FlowError, UsageError

if TYPE_CHECKING:
    from toolrail.flows.flow import Flow


def load_flow(target: str) -> "Flow":
    """Import `FILE.py` or `pkg.module`, and return its `:NAME`, or else its only flow."""
    from toolrail.flows.flow import Flow

    source, colon, name = target.rpartition(":")
    if not colon or target.endswith(".py"):
        source, name = target, ""
    module = _import(source)
    flows = {key: value for key, value in vars(module).items() if isinstance(value, Flow)}
    choices = f"Use {' or '.join(f'{source}:{key}' for key in flows)}."
    if not flows:
        choices = "Assign one at its top level: trip = Flow(...)."

    if not name:
        if len({id(flow) for flow in flows.values()}) == 1:
            return next(iter(flows.values()))
        raise UsageError(f"{source} has {'several flows' if flows else 'no flow'}. {choices}")
    if not hasattr(module, name):
        raise UsageError(f"{source} has no flow named {name!r}. {choices}")
    found = getattr(module, name)
    if not isinstance(found, Flow):
        raise UsageError(f"{target} is of type {type(found).__name__}, not Flow. {choices}")
    return found


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"There is no file {Path(source).absolute()}.")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is not a Python file or module. Write FILE.py:NAME.")
    # As with `python FILE.py` and `python -m module`, the user's other modules can be imported.
    root = Path(source).resolve().parent if is_file else Path.cwd()
    sys.path.insert(0, str(root))
    # Last, so that graphs/refunds.py finds the project's tools/, and no library is shadowed.
    sys.path.append(str(Path.cwd()))
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except FlowError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} doesn't import. {_explain(error, root)}") from error


def _import_file(path: Path) -> ModuleType:
    # Under its own name a sibling that imports the file back shares it. A name that is taken,
    # as in json.py, must go on meaning what it does.
    name = path.stem if path.stem not in sys.modules else f"_toolrail_flow_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("Python has no loader for it")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explain(error: BaseException, root: Path) -> str:
    """Give the error and the last line of the user's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        ours = path.is_relative_to(Path(__file__).parents[1])
        if path.is_relative_to(root) and "site-packages" not in path.parts and not ours:
            where = f"{path}, line {frame.lineno}: "
    advice = ""
    if isinstance(error, ImportError) and "relative import" in str(error):
        advice = ". Name a file inside a package as pkg.module:NAME."
    return f"{where}{type(error).__name__}: {error}{advice}"
