"""The rules of a flow, written the plain way: recursive, one branch after another, with no storage.

It reproduces the recorded cases, so it can say what a flow that nobody recorded should do.
"""

from collections import Counter, defaultdict

from tests.conformance.flow_harness import best_pattern, lanes_of

RANKS = ("EXECUTING", "COMPLETED", "NOOP", "STOPPED", "FAILED", "UNKNOWN", "")
RESULTS = {"end": "COMPLETED", "stop": "STOPPED", "fail": "FAILED"}
MOST_VISITS = 80


class Endless(Exception):
    pass


class Abort(Exception):
    def __init__(self, status, error=None):
        self.status, self.error = status, error


def combine(*codes):
    return max(codes, key=lambda code: ([code.startswith(prefix) for prefix in RANKS].index(True), code))


def expected(case):
    """What each run of the case should report. Raises Endless if one of them would loop for ever."""
    instance, lanes, reports = Instance(case["job"]), lanes_of(case["job"]["flow"]), []
    for run in case["runs"]:
        if refusal := instance.refusal():
            reports.append({"refused": refusal})
            continue
        log = Log(run["script"])
        status, exit_code, error = instance.launch(log)
        steps = defaultdict(list)
        for step in log.steps:
            steps[lanes[step[0]]].append(list(step))
        optional = {name: value for name, value in (("error", error), ("child_jobs", dict(log.children))) if value}
        reports.append({"status": status, "exit_code": exit_code, "steps": dict(steps)} | optional)
    return reports


class Log:
    def __init__(self, script):
        self.script, self.visits, self.steps, self.children = script, Counter(), [], defaultdict(list)

    def outcome(self, name, default):
        self.visits[name] += 1
        if self.visits.total() > MOST_VISITS:
            raise Endless
        return [*self.script.get(name, ())[self.visits[name] - 1 :], default][0]


class Instance:
    def __init__(self, job):
        self.job, self.status = job, None
        self.history, self.children, self.halted = defaultdict(list), {}, set()

    def refusal(self):
        if self.status == "COMPLETED":
            return "already_complete"
        return "not_restartable" if self.status and not self.job["restartable"] else None

    def launch(self, log):
        self.log, self.visited, self.passable, before = log, set(), set(self.halted), len(log.steps)
        self.status, exit_code, error = self.scope(self.job["flow"])
        idle = len(log.steps) == before and self.status != "FAILED"
        return self.status, combine(exit_code, "NOOP") if idle else exit_code, error

    def scope(self, flow):
        endings = []
        try:
            result = self.flow(flow, None, endings)
        except Abort as abort:
            return abort.status, abort.status, abort.error
        return result, combine(result, *(code for status, code in endings if status == result)), None

    def flow(self, flow, previous, endings):
        name = flow["start"]
        while True:
            node, step, ran = flow["nodes"][name], None, False
            if node["type"] == "decider":
                code = self.log.outcome(name, "COMPLETED")
            elif node["type"] in ("flow", "split"):
                self.log.outcome(name, None)
                code, previous = self.branches(node.get("flows") or [node["flow"]], previous, endings), None
                if code == "STOPPED":
                    return code
            else:
                abandon(previous)
                step, ran = self.step(name, node)
                code, previous = step[2], step
            way = self.way_out(flow, name, code, step)
            if way["then"] == "stop":
                key = (name, way["on"])
                if key in self.passable and not (way["node"] == name and ran):
                    self.passable.remove(key)
                    way = way | {"then": "to"}
                else:
                    self.halted.add(key)
                    abandon(step if way["node"] != name else None)
            if way["then"] != "to":
                endings.append((result := RESULTS[way["then"]], way.get("exit_code", result)))
                return result
            name = way["node"]

    def way_out(self, flow, name, code, step):
        if table := {each["on"]: each for each in flow["transitions"] if each["from"] == name}:
            if (pattern := best_pattern(table, code)) is None:
                raise Abort("FAILED", "no_transition")
            return table[pattern]
        if code == "FAILED" or (step and step[1] in ("FAILED", "ABANDONED")):
            return {"then": "fail"}
        return {"then": "to", "node": successor} if (successor := flow["nodes"][name].get("next")) else {"then": "end"}

    def branches(self, flows, previous, endings):
        results, aborts = [], []
        for flow in flows:
            try:
                results.append(self.flow(flow, previous, endings))
            except Abort as abort:
                aborts.append(abort)
        if aborts:
            raise aborts[0]
        return max(results, key=list(RESULTS.values()).index)

    def step(self, name, node):
        history, first_visit = self.history[name], name not in self.visited
        self.visited.add(name)
        done = ("ABANDONED",) if node.get("allow_start_if_complete") else ("ABANDONED", "COMPLETED")
        if first_visit and history and history[-1][1] in done:
            return history[-1], False
        if len(history) >= node.get("start_limit", float("inf")):
            raise Abort("FAILED", "start_limit")
        history.append(step := [name])
        self.log.steps.append(step)
        outcome = self.log.outcome(name, "complete")
        if node["type"] == "flow_step":
            step += self.scope(node["flow"])[:2]
        elif node["type"] == "job_step":
            step += self.child(name, node["job"])
        elif outcome == "raise":
            step += ["FAILED", "FAILED"]
        else:
            step += ["COMPLETED", "COMPLETED" if outcome == "complete" else combine("COMPLETED", outcome[5:])]
        if step[1] == "STOPPED":
            raise Abort("STOPPED")
        return step, True

    def child(self, name, job):
        child = self.children.setdefault(name, Instance(job))
        if child.refusal():
            return ["FAILED", "FAILED"]
        self.log.children[name].append(result := list(child.launch(self.log)[:2]))
        return result


def abandon(step):
    if step and step[1] == "FAILED":
        step[1] = "ABANDONED"
