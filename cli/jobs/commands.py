"""The options and help of demo, run, launch, validate, verify, stop, scale, ui and down."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from regrow.cli.common.options import (
    AnyName,
    AsJson,
    Force,
    Fresh,
    JobFile,
    Name,
    NewName,
    Nodes,
    Resume,
    Spares,
    StartFrom,
    given,
    is_job_file,
)
from regrow.core.common.errors import BadInput
from regrow.infra.system import imports


def demo(
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on, in place of Python's.")
    ] = None,
    steps: Annotated[int, typer.Option(min=60, help="How long to train.")] = 400,
) -> None:
    """Train, break nodes, recover, and check the result against an undisturbed run."""
    from regrow.cli.jobs.demo import run_demo

    run_demo(data, steps)


class RunCommand(TyperCommand):
    """Parses `regrow run`, where options after a script are the script's own.

    Options after a job file are Regrow's.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            flag for one in self.params if not getattr(one, "is_flag", True) for flag in one.opts
        }
        words = [
            word
            for before, word in zip(["", *args], args, strict=False)
            if not word.startswith("-") and before not in valued
        ]
        ctx.allow_interspersed_args = bool(words) and is_job_file(words[0])
        return super().parse_args(ctx, args)


def run(
    words: Annotated[
        list[str],
        typer.Argument(metavar="JOB.yaml | SCRIPT [ARGS]...", help="Options go before a script."),
    ],
    name: NewName = None,
    nodes: Nodes = None,
    spares: Spares = None,
    nproc_per_node: Annotated[
        str | None,
        typer.Option("--nproc-per-node", "--nproc_per_node", help="By default one per GPU, or 1."),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background.")] = False,
    resume: Resume = False,
    fresh: Fresh = False,
    start_from: StartFrom = None,
) -> None:
    """Run a job. Running the same name again resumes it.

    Exit code: 0 succeeded, 1 failed, 2 bad input, 3 stopped.
    """
    with imports.gc_frozen():
        from regrow.cli.jobs.run import run_job
        from regrow.infra.jobs import specs

    overrides = given(name=name, nodes=nodes, spares=spares, procs_per_node=nproc_per_node)
    if module or not is_job_file(words[0]):
        spec = specs.from_command(["-m"] * module + words, overrides)
    elif len(words) > 1:
        raise BadInput(f"{words[1]!r} follows a job file. Put arguments in its `command`.")
    else:
        spec = specs.to_run(Path(words[0]), overrides, lambda line: print(line, file=sys.stderr))
    run_job(spec, detach=detach, resume=resume, fresh=fresh, start_from=start_from)


def launch() -> None:
    """Run on each node, in place of torchrun or hyperpodrun."""
    # Only listed here for `--help`: `main` passes its arguments on without Typer.


def validate(file: Path, name: NewName = None, as_json: AsJson = False) -> None:
    """Print the resolved job file, or every error in it. Reads HyperPod manifests too."""
    from regrow.cli.jobs.validate import validate_file

    if file.suffix == ".py":
        raise BadInput(
            f"{file} is a script. Name a job file, such as one with `command: [{file}]`."
        )
    validate_file(file, given(name=name), as_json=as_json)


def verify(
    file: JobFile,
    steps: Annotated[int, typer.Option(help="How many to compare.")] = 12,
    name: NewName = None,
) -> None:
    """Run a job's first steps twice, calmly and through a lost node and a resize, and compare.

    Exit code: 0 they agree, 1 they differ or cannot be compared, 2 bad input.
    """
    from regrow.cli.jobs.verify import verify_job
    from regrow.infra.jobs import specs

    if is_job_file(str(file)):
        spec = specs.to_run(file, given(name=name), lambda line: print(line, file=sys.stderr))
    else:
        spec = specs.from_command([str(file)], given(name=name))
    raise typer.Exit(verify_job(spec, steps))


def stop(name: Name, force: Force = False) -> None:
    """Save at an agreed step and stop the job."""
    from regrow.cli.jobs.stop import stop_job

    stop_job(name, force=force)


def scale(
    name: Name, nodes: Annotated[int, typer.Argument(metavar="N", help="The number of nodes.")]
) -> None:
    """Set the size that an elastic job aims for. It changes at the end of a step."""
    from regrow.infra.jobs import resizing
    from regrow.infra.state.home import JobFolder

    print(resizing.request(JobFolder.existing(name), nodes))


def ui(name: AnyName = None) -> None:
    """Print the Prefect UI's address, and start the server if need be."""
    from regrow.cli.jobs.ui import print_ui_address

    print_ui_address(name)


def down(
    force: Force = False,
    job: Annotated[
        Path | None,
        typer.Option(
            metavar="JOB.yaml", help="Only this job, with its remote nodes from any home."
        ),
    ] = None,
) -> None:
    """Stop everything that Regrow started under this home. Jobs save first."""
    from regrow.cli.jobs.stop import stop_everything

    stop_everything(job, force=force)
