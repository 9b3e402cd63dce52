"""`dlakit trace`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dlakit.base.errors import Error
from dlakit.base.progress import track
from dlakit.cli.options import Json, RequiredTarget
from dlakit.cli.output import print_json
from dlakit.nvdla.hardware.configs import Config, resolve_target
from dlakit.nvdla.traces.player import play_trace


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Traces: .cfg files, or input.txn for nv_full.")
    ],
    target: RequiredTarget,
    as_json: Json = False,
) -> None:
    """Play register traces on the NVDLA simulator. The status is 0 only if every check holds."""
    config = resolve_target(target)
    results = [_result(file, config) for file in track(files, "Playing")]
    for result in results:
        for error in result["errors"]:
            print(f"error: {error}", file=sys.stderr)
        if not as_json:
            checks = f" ({result['checks']} check{'s' * (result['checks'] != 1)})" if result["passed"] else ""
            print(f"{'PASS' if result['passed'] else 'FAIL'} {result['file']}{checks}")
    passed = sum(result["passed"] for result in results)
    if as_json:
        print_json(results)
    elif len(results) > 1:
        print(f"{passed} of {len(results)} traces passed")
    if passed < len(results):
        raise typer.Exit(1)


def _result(file: str, config: Config) -> dict[str, Any]:
    try:
        outcome = play_trace(Path(file), config)
        checks, errors = outcome.checks, list(outcome.failures)
    except Error as error:
        checks, errors = 0, [str(error)]
    return {"file": file, "passed": not errors, "cycles": None, "checks": checks, "errors": errors}
