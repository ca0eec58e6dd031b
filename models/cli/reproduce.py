"""`istd reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from ..workflows.reproduction.experiments import EXPERIMENTS, GROUPS, select_experiments
from .options import Compile, Device, Settings, parse_settings


def reproduce(
    experiments: Annotated[list[str], Argument(help=f"{', '.join([*GROUPS, *EXPERIMENTS])}.")],
    data: Annotated[Path, Option(envvar="ISTD_DATA", help="The directory that holds SIRST, NUDT-SIRST and IRSTD-1k.")],
    out: Annotated[Path, Option(help="The directory for runs and results. Finished work is kept.")] = Path("runs"),
    weights: Annotated[
        str | None, Option(help="Score this checkpoint, or bundled weights by name; train nothing.")
    ] = None,
    settings: Settings = None,
    compiled: Compile = False,
    device: Device = None,
) -> None:
    """Run the papers' experiments, or make the bundled weights again. Writes JSON and a table for each."""
    from ..workflows.distributed import is_main_process, process_group
    from ..workflows.reproduction.runner import Reproduction

    selected_experiments = select_experiments(experiments, with_weights=weights is not None)
    with process_group(device) as selected_device:
        reproduction = Reproduction(
            data, out, selected_device, parse_settings(settings), weights, compiled, progress=True
        )
        for name, experiment in selected_experiments.items():
            table = reproduction.run(name, experiment)
            if is_main_process():
                echo(table)
