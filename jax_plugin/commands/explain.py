"""`kiln explain`."""

import sys
from argparse import Namespace

from jax_kiln.commands import reading
from jax_kiln.reports.analysis import analyze
from jax_kiln.reports.explaining import measure
from jax_kiln.runtime.executables import compile_job
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.loading.direct import Runner
from jax_kiln.support import files
from jax_kiln.support.errors import FailedPrecondition


def main(arguments: Namespace) -> None:
    contents = reading.read(arguments.file)
    reading.find_jaxs_handlers()
    compiled = compile_job(Job.of(contents.blueprint(), arguments.target), with_callers=True)
    measured = None
    try:
        if not arguments.no_run:
            runner = Runner(compiled.binary)
            args = reading.arguments_for(contents, arguments.arguments, runner.parameter_shapes)
            with runner.uploaded(args) as call:
                _, measured = measure(call)
    except FailedPrecondition as error:
        print(f"kiln: Nothing was measured. {error}", file=sys.stderr)
    report = analyze(compiled, measured)
    print(report)
    if arguments.html:
        files.write_atomically(arguments.html, report.to_html().encode())
    if arguments.json:
        files.write_atomically(arguments.json, report.to_json().encode())
