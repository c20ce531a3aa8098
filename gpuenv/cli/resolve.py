"""`gpuenv resolve`"""

from typing import Annotated

from gpuenv.cli.flags import OutputFlags, RequestFlags, SourceFlags, TargetFlags, flag
from gpuenv.cli.output import print_json, say


def command(
    request: RequestFlags,
    target: TargetFlags,
    source: SourceFlags,
    output: OutputFlags,
    split: Annotated[
        bool, flag("--split", "Where no one stack runs on all machines, find the fewest that do.")
    ] = False,
) -> None:
    """Choose the stack and show it with the reasons. Changes nothing."""
    from gpuenv.cli.plan_view import show_plan, show_warnings
    from gpuenv.model.fleet import describe_group
    from gpuenv.operations.resolve import resolve

    reporter = output.reporter
    plans = resolve(request, target, source, reporter, split=split)
    for number, plan in enumerate(plans, 1):
        if output.json:
            show_warnings(plan, reporter)
            continue
        if len(plans) > 1:
            if number > 1:
                say()
            say(f"{number} of {len(plans)}, {describe_group(plan.target.machines)}", label="Group")
        show_plan(plan, reporter)
    if output.json and split:
        print_json({"groups": [p.to_json() | {"machines": p.target.names} for p in plans]})
    elif output.json:
        print_json(plans[0].to_json())
