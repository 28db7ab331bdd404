"""Runs kvconductor beside its peers on the same events and queries, and prints figures and targets."""

import argparse
import gc
import os
import resource
import sys
import time
import traceback
from pathlib import Path

from .isolation import enter_private_network
from .results import Results, describe_run
from .sides.baseline import choose_baseline
from .suites import CASES
from .suites.options import Case, Options
from .workload.traces import generate_trace, read_trace

_ROW = "  {:<66} {:>12} {:>12} {:>7}  {:<21} {}"


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benches", description=__doc__, epilog=f"cases: {' '.join(CASES)}"
    )
    parser.add_argument("names", nargs="*", metavar="SUITE", help="a suite or a case (default: headline)")
    parser.add_argument("--trace", type=Path, help="in Mooncake's format (default: a generated one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--quick", action="store_true", help="an eighth of the size; the figures are rough")
    parser.add_argument("--runs", type=int, default=1, metavar="N", help="repeat each case this often")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a built checkout, in Dynamo's place")
    arguments = parser.parse_args()
    if arguments.baseline:
        if not any(arguments.baseline.glob("python/kvconductor/_core*.so")):
            parser.error(f"{arguments.baseline} is no built checkout; run `make demo` there first")
        choose_baseline(arguments.baseline)

    selected: dict[str, Case] = {}
    for wanted in arguments.names or ["headline"]:
        matching = {name: case for name, case in CASES.items() if f"{name}.".startswith(f"{wanted}.")}
        if not matching:
            parser.error(f"no suite or case is called {wanted}; --help lists them")
        selected |= matching

    enter_private_network()
    try:
        trace = read_trace(arguments.trace) if arguments.trace else generate_trace()
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {arguments.trace} as a Mooncake trace: {error!r}")
    if not trace:
        parser.error(f"{arguments.trace} holds no requests")
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    os.environ["DYN_LOG"] = "error"  # Dynamo should not pay for logging
    gc.disable()  # no pause inside a timed call

    results = Results(describe_run(arguments.trace, arguments.quick))
    print(*(f"{key}: {value}" for key, value in results.run.items()), sep="\n")
    print(_ROW.format("", "kvconductor", "best peer", "ratio", "target", ""))
    failed = []
    for name, case in [*selected.items()] * arguments.runs:
        print(name, flush=True)
        start = time.monotonic()
        try:
            for figure in case(Options(trace, arguments.quick)):
                results.cases.setdefault(name, []).append(figure)
                print(_ROW.format(*figure.cells()).rstrip(), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"  ({time.monotonic() - start:.0f} s)")
        gc.collect()
        if arguments.json:
            results.write(arguments.json)
    if failed:
        print("failed:", *failed, file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
