"""How the time and memory of `toolrail audit` grow with the log.

    python benchmarks/audit.py LOGS.jsonl [--flow FLOW]

The conversations of LOGS are repeated under new ids to make each size, as JSON Lines and as a JSON
array. Each audit is a process of its own, so its figures include starting Python.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

AIRLINE = Path(__file__).parents[1] / "examples/airline/flow.py"


def write_log(source: Path, path: Path, size: int) -> None:
    lines = source.read_text(encoding="utf-8-sig").split("\n")
    records = itertools.cycle(json.loads(line) for line in lines if line.strip())
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as file:
        for number, record in enumerate(itertools.islice(records, size)):
            file.write((between if number else start) + json.dumps(record | {"id": number}))
        file.write(end)


def measure(flow: str, log: Path, size: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes of one audit."""
    command = [sys.executable, "-m", "toolrail", "audit", flow, str(log), "--json"]
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=output) as process:
            _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        report = json.load(output)
    if report.get("conversations") != size:
        sys.exit(f"The audit did not read {size} conversations: {str(report)[-500:]}")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return seconds, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path)
    parser.add_argument("--flow", default=str(AIRLINE))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000])
    args = parser.parse_args()
    print("| Format | Conversations | Log, MB | Seconds | CPU seconds | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for (name, suffix), size in itertools.product(
        {"JSON Lines": "jsonl", "JSON array": "json"}.items(), args.sizes
    ):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, f"log.{suffix}")
            write_log(args.logs, log, size)
            figures = (log.stat().st_size / 2**20, *measure(args.flow, log, size))
        print(f"| {name} | {size:,} |", *(f"{figure:.1f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
