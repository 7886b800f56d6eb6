"""The options and help of checkpoints and export."""

from typing import Annotated

import typer

from regrow.cli.common.options import AsJson

Checkpoints = Annotated[
    str,
    typer.Argument(
        metavar="NAME|FOLDER|S3-URL", help="A job, the place of its checkpoints, or one checkpoint."
    ),
]


def checkpoints(
    source: Checkpoints,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the checksums.")] = False,
    as_json: AsJson = False,
) -> None:
    """List a job's checkpoints, and verify their checksums.

    Exit code: 0 no damage found, 1 one is damaged, 2 bad input.
    """
    from regrow.cli.checkpoint.checkpoints import list_checkpoints

    raise typer.Exit(list_checkpoints(source, verify=not no_verify, as_json=as_json))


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
    from regrow.cli.checkpoint.export import export_weights

    export_weights(source, output, step=step, dtype=dtype, shard_size=max_shard_size, force=force)
