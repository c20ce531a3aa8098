"""`gpuenv resolve`"""

from typing import Annotated

import typer

from gpuenv.cli.output import OutputOptions, print_json, say
from gpuenv.cli.plan_view import show_plan, show_warnings
from gpuenv.cli.request_options import RequestOptions
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions


def command(
    request: RequestOptions,
    target: TargetOptions,
    source: SourceOptions,
    output: OutputOptions,
    split: Annotated[
        bool,
        typer.Option("--split", help="Where no one stack runs on all machines, find the fewest that do."),
    ] = False,
) -> None:
    """Choose the stack and show it with the reasons. Changes nothing."""
    from gpuenv.index.client import IndexClient
    from gpuenv.index.head_start import ask_ahead

    reporter = output.reporter
    inputs = request.load(source.settings())
    machines = target.target(reporter, inputs.python)
    client = IndexClient(inputs.settings, reporter)
    ask_ahead(client, inputs.request)
    from gpuenv.resolver.core import resolve_request, resolve_split

    options = [
        *request.arguments()[len(request.requirements or ()) :],
        *target.arguments(),
        *source.arguments(),
    ]
    if split:
        plans = resolve_split(inputs.request, machines, client, command="resolve", options=options)
    else:
        plans = [resolve_request(inputs.request, machines, client, command="resolve", options=options)]
    for number, plan in enumerate(plans, 1):
        if output.json:
            show_warnings(plan, reporter)
            continue
        if len(plans) > 1:
            from gpuenv.model.fleet import describe_group

            if number > 1:
                say()
            say(f"{number} of {len(plans)}, {describe_group(plan.target.machines)}", label="Group")
        show_plan(plan, reporter)
    if output.json and split:
        print_json(
            {"groups": [p.to_json() | {"machines": [m.name for m in p.target.machines]} for p in plans]}
        )
    elif output.json:
        print_json(plans[0].to_json())
