"""Defines a flow case through the public API, plays its runs, and reports them in the form of `expect`.

Scripts and visit counts are files in the folder that the job gets as its parameter, so that any process can run a step.
"""

import json
import re
import shutil
from collections import defaultdict

from batch_celery import (
    AlreadyComplete,
    Decider,
    Flow,
    FlowStep,
    JobStep,
    NotRestartable,
    Split,
    Tasklet,
    end,
    fail,
    stop,
)

ERRORS = {"NoTransition": "no_transition", "StartLimitExceeded": "start_limit"}


class Scripted(Exception):
    pass


def next_in_script(ctx, default):
    folder = ctx.params["folder"]
    with open(folder / f"visits-{ctx.step_name.encode().hex()}", "a") as visits:
        visit = visits.tell()
        visits.write(".")
    script = json.loads((folder / "script.json").read_text()).get(ctx.step_name, [])
    return script[visit] if visit < len(script) else default


def scripted_step(ctx):
    outcome = next_in_script(ctx, "complete")
    if outcome == "raise":
        raise Scripted(ctx.step_name)
    return None if outcome == "complete" else outcome.removeprefix("exit:")


def scripted_decider(ctx):
    return next_in_script(ctx, "COMPLETED")


def best_pattern(patterns, code):
    def matches(pattern):
        return re.fullmatch("".join({"*": ".*", "?": "."}.get(each, re.escape(each)) for each in pattern), code)

    return min(filter(matches, patterns), key=lambda each: ("*" in each, -len(re.sub("[*?]", "", each))), default=None)


def define(batch, name, job):
    return batch.job(name, build_flow(batch, name, job["flow"]), restartable=job["restartable"])


def build_flow(batch, job_name, described, name=None):
    nodes = {key: build_node(batch, job_name, key, node) for key, node in described["nodes"].items()}
    flow = Flow(nodes[described["start"]], name=name)
    for key, node in described["nodes"].items():
        table = {each["on"]: build_target(each, nodes) for each in described["transitions"] if each["from"] == key}
        if node.get("next") == key:
            table = {"FAILED": fail(), "*": nodes[key]}  # A sequence cannot hold a node twice.
        elif "next" in node:
            flow = flow.chain(nodes[key], nodes[node["next"]])
        if node["type"] != "decider" and (pattern := best_pattern(table, "FAILED")):
            table["FAILED"] = table[pattern]
        for code in failure_codes(node.get("job", node)["flow"]) if node["type"] in ("flow_step", "job_step") else ():
            if (pattern := best_pattern(table, code)) and best_pattern([pattern], "COMPLETED"):
                table[code] = table[pattern]
        if table:
            flow = flow.on(nodes[key], table)
    return flow


def failure_codes(flow):
    yield from (each["exit_code"] for each in flow["transitions"] if each["then"] == "fail" and each.get("exit_code"))
    for node in flow["nodes"].values():
        for inner in [node["flow"]] if node["type"] == "flow" else node.get("flows", ()):
            yield from failure_codes(inner)


def build_node(batch, job_name, name, node):
    options = {key: node[key] for key in ("start_limit", "allow_start_if_complete") if key in node}
    match node["type"]:
        case "step":
            return Tasklet(name, scripted_step, **options)
        case "decider":
            return Decider(name, scripted_decider)
        case "split":
            return Split(*(build_flow(batch, job_name, branch) for branch in node["flows"]), name=name)
        case "flow":
            return build_flow(batch, job_name, node["flow"], name)
        case "flow_step":
            return FlowStep(name, build_flow(batch, job_name, node["flow"]), **options)
        case "job_step":
            return JobStep(name, define(batch, f"{job_name}.{name}", node["job"]), **options)
    raise ValueError(f"Unknown type of node: {node}")


def build_target(transition, nodes):
    if transition["then"] == "to":
        return nodes[transition["node"]]
    if transition["then"] == "stop":
        return stop(transition.get("exit_code"), restart_at=nodes[transition["node"]])
    return {"end": end, "fail": fail}[transition["then"]](transition.get("exit_code"))


def lanes_of(flow, lane="main"):
    lanes = {}
    for name, node in flow["nodes"].items():
        lanes[name] = lane
        for index, branch in enumerate(node.get("flows", ())):
            lanes |= lanes_of(branch, f"{name}/{index}")
        if inner := node.get("job", node).get("flow"):
            lanes |= lanes_of(inner, lane)
    return lanes


def play(job, case, folder, *, on_workers=False):
    """Launch the case's runs in order, and return what each of them did."""
    folder, seen = folder / "run", []
    for run in case["runs"]:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "script.json").write_text(json.dumps(run["script"]))
        try:
            execution = job.launch({"folder": folder}).wait(90) if on_workers else job.run({"folder": folder})
        except AlreadyComplete:
            seen.append({"refused": "already_complete"})
        except NotRestartable:
            seen.append({"refused": "not_restartable"})
        else:
            seen.append(observe(execution, lanes_of(case["job"]["flow"])))
    return seen


def observe(root, lanes):
    family, steps, child_jobs = [root], [], defaultdict(list)
    for execution in family:
        for step in execution.steps:
            steps.append(step)
            # A step whose launch was refused still points at the child that it had before.
            if step.child_id and step.child_id > root.id and all(step.child_id != each.id for each in family):
                family.append(child := root.batch.execution(step.child_id))
                child_jobs[step.name].append([child.status, child.exit_code])
    by_lane = defaultdict(list)
    for step in sorted(steps, key=lambda step: step.id):
        by_lane[lanes[step.name]].append([step.name, step.status, step.exit_code])
    seen = {"status": root.status, "exit_code": root.exit_code, "steps": by_lane}
    # A job also repeats the error of a flow step or job step that failed, but then that is not what ended it.
    if root.error and root.error.type in ERRORS and all(step.error != root.error for step in steps):
        seen["error"] = ERRORS[root.error.type]
    if child_jobs:
        seen["child_jobs"] = child_jobs
    return json.loads(json.dumps(seen))
