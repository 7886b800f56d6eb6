"""The commands. Each imports what it needs, so that none pays for another."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from regrow.cli.planning.command import plan
from regrow.core.errors import BadInput
from regrow.infra import imports

app = typer.Typer(
    help="Self-healing PyTorch training. Start with `regrow demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]
AnyName = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A job's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")]
Force = Annotated[bool, typer.Option("--force", help="Do not wait for a checkpoint.")]
JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml")]
NewName = Annotated[
    str | None, typer.Option(help="By default the file's stem. Chooses among a manifest's jobs.")
]
Nodes = Annotated[int | None, typer.Option(help="Nodes that train. By default 1.")]
Spares = Annotated[int | None, typer.Option(help="Warm nodes that stand by.")]
Resume = Annotated[bool, typer.Option("--resume", help="Accept a changed command.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set the earlier run aside.")]
StartFrom = Annotated[
    str | None, typer.Option("--from", metavar="CHECKPOINT", help="Its step, folder or S3 URL.")
]
Team = Annotated[str | None, typer.Option(help="Whose quota it counts against.")]
Priority = Annotated[str | None, typer.Option(help="A number, or a class of the cluster.")]
ClaimName = Annotated[str, typer.Argument(metavar="NAME", help="The claim's name.")]
Checkpoints = Annotated[
    str,
    typer.Argument(
        metavar="NAME|FOLDER|S3-URL", help="A job, the place of its checkpoints, or one checkpoint."
    ),
]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"regrow {version('regrow')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on, in place of Python's.")
    ] = None,
    steps: Annotated[int, typer.Option(min=60, help="How long to train.")] = 400,
) -> None:
    """Train, break nodes, recover, and check the result against an undisturbed run."""
    from regrow.cli.demo import run_demo

    run_demo(data, steps)


class _RunCommand(TyperCommand):
    """What follows a script is the script's. What follows a job file is ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            flag for one in self.params if not getattr(one, "is_flag", True) for flag in one.opts
        }
        words = [
            word
            for before, word in zip(["", *args], args, strict=False)
            if not word.startswith("-") and before not in valued
        ]
        ctx.allow_interspersed_args = bool(words) and _is_job_file(words[0])
        return super().parse_args(ctx, args)


def _given(**options: object) -> dict[str, object]:
    return {key: value for key, value in options.items() if value is not None}


def _is_job_file(word: str) -> bool:
    """A manifest with placeholders is often named `job.yaml-template`."""
    return bool(re.search(r"(?i)\.(ya?ml|json)([.-](template|tmpl|tpl))?$|\.template$", word))


@app.command(cls=_RunCommand)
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
    with imports.for_good():
        from regrow.cli import running
        from regrow.infra import specs

    overrides = _given(name=name, nodes=nodes, spares=spares, procs_per_node=nproc_per_node)
    if module or not _is_job_file(words[0]):
        spec = specs.from_command(["-m"] * module + words, overrides)
    elif len(words) > 1:
        raise BadInput(f"{words[1]!r} follows a job file. Put arguments in its `command`.")
    else:
        spec = specs.to_run(Path(words[0]), overrides, lambda line: print(line, file=sys.stderr))
    running.run(spec, detach=detach, resume=resume, fresh=fresh, start_from=start_from)


@app.command()
def launch() -> None:
    """Run on each node, in place of torchrun or hyperpodrun."""
    # It is only listed here: `main` hands its words on untouched.


@app.command()
def validate(file: Path, name: NewName = None, as_json: AsJson = False) -> None:
    """Print the resolved job file, or every error in it. Reads HyperPod manifests too."""
    from regrow.cli import reading

    if file.suffix == ".py":
        raise BadInput(
            f"{file} is a script. Name a job file, such as one with `command: [{file}]`."
        )
    reading.validate(file, _given(name=name), as_json=as_json)


@app.command()
def verify(
    file: JobFile,
    steps: Annotated[int, typer.Option(help="How many to compare.")] = 12,
    name: NewName = None,
) -> None:
    """Run a job's first steps twice, calmly and through a lost node and a resize, and compare.

    Exit code: 0 they agree, 1 they differ or cannot be compared, 2 bad input.
    """
    from regrow.cli import verifying
    from regrow.infra import specs

    if _is_job_file(str(file)):
        spec = specs.to_run(file, _given(name=name), lambda line: print(line, file=sys.stderr))
    else:
        spec = specs.from_command([str(file)], _given(name=name))
    raise typer.Exit(verifying.verify(spec, steps))


@app.command()
def status(name: AnyName = None, as_json: AsJson = False) -> None:
    """Show one job with its nodes, or list them all."""
    from regrow.cli import reading

    reading.status(name, as_json=as_json)


@app.command()
def events(name: Name, as_json: AsJson = False, follow: Follow = False) -> None:
    """Print the job's journal, one event a line."""
    from regrow.cli import reading

    reading.events(name, as_json=as_json, follow=follow)


@app.command()
def logs(
    name: Name,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's.")] = None,
    follow: Follow = False,
) -> None:
    """Print the workers' output."""
    from regrow.cli import reading

    reading.logs(name, rank, follow=follow)


@app.command()
def report(
    name: Name,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", help="By default NAME-report.html."),
    ] = None,
    node_hour_price: Annotated[
        str | None, typer.Option(metavar="DOLLARS", help="In place of the job file's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the goodput ledger.")] = False,
) -> None:
    """Write one HTML page: what broke, for how long, what it cost and what to change."""
    from regrow.cli.options import parsed
    from regrow.cli.report import writing
    from regrow.core.units import parse_price

    price = parsed("--node-hour-price", node_hour_price, parse_price)
    writing.report(name, output, price, as_json=as_json)


app.command()(plan)


@app.command()
def metrics(name: Name) -> None:
    """Send TensorBoard and MLflow what they have missed of a job that has ended."""
    from regrow.cli import resending

    raise typer.Exit(resending.resend(name))


@app.command()
def checkpoints(
    source: Checkpoints,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the checksums.")] = False,
    as_json: AsJson = False,
) -> None:
    """List a job's checkpoints, and verify their checksums.

    Exit code: 0 no damage found, 1 one is damaged, 2 bad input.
    """
    from regrow.cli.checkpoints import list_checkpoints

    raise typer.Exit(list_checkpoints(source, verify=not no_verify, as_json=as_json))


@app.command()
def export(
    source: Checkpoints,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A .safetensors file, or a folder.")
    ],
    step: Annotated[int | None, typer.Option(min=0, help="By default the newest.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="float16, bfloat16, float32 or float64.")
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Of the tensors in one file, and so in memory.")
    ] = "5GB",
    force: Annotated[bool, typer.Option("--force", help="Replace weights that are there.")] = False,
) -> None:
    """Write a checkpoint's model weights as safetensors.

    Exit code: 0 written, 1 the checkpoint is damaged, 2 bad input.
    """
    from regrow.cli import exporting

    exporting.export(source, output, step=step, dtype=dtype, shard_size=max_shard_size, force=force)


@app.command()
def stop(name: Name, force: Force = False) -> None:
    """Save at an agreed step and stop the job."""
    from regrow.cli import control

    control.stop(name, force=force)


@app.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a number
def scale(
    name: Name, nodes: Annotated[int, typer.Argument(metavar="N", help="The number of nodes.")]
) -> None:
    """Set the size that an elastic job aims for. It changes at the end of a step."""
    from regrow.infra import resizing
    from regrow.infra.home import JobFolder

    print(resizing.request(JobFolder.existing(name), nodes))


@app.command()
def fault(
    name: Name,
    kind: Annotated[
        str,
        typer.Argument(
            help="kill-worker, kill-node, freeze-worker, freeze-node, cut-node, gpu-error, "
            "hang, slow-node, nan or flip-bits."
        ),
    ],
    node: Annotated[
        str | None, typer.Option(metavar="ID", help="By default the last active one.")
    ] = None,
) -> None:
    """A fire drill: break a running job for real, and tell its controller nothing."""
    from regrow.infra import drills
    from regrow.infra.home import JobFolder

    print(drills.inject(JobFolder.existing(name), kind, node))


@app.command()
def diagnose(
    file: Annotated[str, typer.Argument(metavar="FILE|-", help="A kernel's or a worker's log.")],
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Apply this job's health.signals.")
    ] = None,
    each: Annotated[bool, typer.Option("--each", help="Every signal, as it comes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a log calls for: ignore, restart, reboot, replace or fail."""
    from regrow.cli import diagnosing

    diagnosing.diagnose(file, job, each=each, as_json=as_json)


@app.command()
def check(
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Apply this job's health.checks.")
    ] = None,
    seconds: Annotated[
        str | None, typer.Option(metavar="N", help="Of stress. By default 5 on GPUs, else 0.1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put this machine through the checks that a node must pass.

    Exit code: 0 passed or doubtful, 1 failed, 2 bad input.
    """
    from regrow.cli import checking

    raise typer.Exit(checking.check(job, seconds, as_json=as_json))


@app.command()
def ui(name: AnyName = None) -> None:
    """Print the Prefect UI's address, and start the server if need be."""
    from regrow.cli import control

    control.ui(name)


@app.command()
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
    from regrow.cli import control

    control.down(job, force=force)


@app.command()
def govern(file: Annotated[Path, typer.Argument(metavar="CLUSTER.yaml")]) -> None:
    """Keep a pool of checked nodes, and share it among the jobs that are submitted."""
    from regrow.cli import governing

    governing.govern(file)


@app.command()
def submit(
    file: JobFile,
    name: NewName = None,
    nodes: Nodes = None,
    team: Team = None,
    priority: Priority = None,
    resume: Resume = False,
    fresh: Fresh = False,
    start_from: StartFrom = None,
) -> None:
    """Add a job to the shared cluster's queue, and return."""
    from regrow.cli import sharing

    overrides = _given(name=name, nodes=nodes, team=team, priority=priority)
    sharing.submit(file, overrides, resume=resume, fresh=fresh, start=start_from)


@app.command()
def queue(as_json: AsJson = False) -> None:
    """Show use and borrowing by team, and what each waiting job lacks."""
    from regrow.cli import sharing

    sharing.queue(as_json=as_json)


@app.command()
def claim(
    name: ClaimName,
    nodes: Annotated[int, typer.Option(min=1, help="How many.")],
    team: Team = None,
    priority: Priority = None,
    wait: Annotated[bool, typer.Option("--wait", help="Until it has the nodes.")] = False,
) -> None:
    """Take nodes of the shared cluster for another workload, and print their machines."""
    from regrow.cli import sharing

    sharing.claim(name, nodes, team, priority, wait=wait)


@app.command()
def release(name: ClaimName) -> None:
    """Give a claim's nodes back to the shared cluster."""
    from regrow.cli import sharing

    sharing.release(name)


@app.command()
def serve(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default the last one used.")
    ] = None,
) -> None:
    """Keep a Prefect server, the work pool `regrow` and a worker running."""
    from regrow.cli import deploying

    deploying.serve(port)


@app.command()
def retrain(
    file: JobFile,
    force: Annotated[bool, typer.Option("--force", help="Although nothing has changed.")] = False,
) -> None:
    """Retrain now if the data has changed, and promote the new model if it is better."""
    from regrow.cli import deploying

    deploying.retrain(file, force=force)


@app.command()
def schedule(
    file: JobFile,
    cron: Annotated[str, typer.Option(metavar="EXPR", help='Such as "0 3 * * *".')],
    timezone: Annotated[str | None, typer.Option(help="By default UTC.")] = None,
    send: Annotated[
        bool, typer.Option("--send", help="The worker is on a controller host.")
    ] = False,
) -> None:
    """Retrain on a schedule, as a Prefect deployment."""
    from regrow.cli import deploying

    deploying.schedule(file, cron, timezone, send=send)


@app.command()
def unschedule(name: Name) -> None:
    """Delete a job's retraining deployment."""
    from regrow.cli import deploying

    deploying.unschedule(name)


@app.command()
def send(
    file: JobFile,
    name: NewName = None,
    nodes: Nodes = None,
    spares: Spares = None,
    resume: Resume = False,
    fresh: Fresh = False,
    start_from: StartFrom = None,
) -> None:
    """Send an AWS job with its folder to the controller host at PREFECT_API_URL, and start it."""
    from regrow.cli import deploying
    from regrow.infra import specs

    spec = specs.from_file(file, _given(name=name, nodes=nodes, spares=spares))
    deploying.send(spec, _given(resume=resume, fresh=fresh, start_from=start_from))


@app.command()
def stack(
    bucket: Annotated[str, typer.Option(help="An S3 bucket that exists.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write it.")] = Path(
        "regrow-stack.yaml"
    ),
) -> None:
    """Write the CloudFormation template for a controller host, and upload this build for it."""
    from regrow.cli import cloud

    cloud.write_stack(bucket, output)


@app.command()
def lifecycle(file: JobFile) -> None:
    """Print the script that the nodes of an existing HyperPod cluster must run."""
    from regrow.cli import cloud

    cloud.print_lifecycle(file)
