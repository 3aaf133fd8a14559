"""A job's graph as a Mermaid flowchart."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

from batch_celery.model.graph import Graph, GraphElement, Transition
from batch_celery.pipelines.definition.cycles import edges
from batch_celery.pipelines.definition.plan import ROOT, Plan, plan_of
from batch_celery.pipelines.rules.views import wanted

_SHAPES = {"decider": '{{"{}"}}', "partitioned": '[["{}"]]', "job": '[/"{}"/]'}


def draw(graph: Graph) -> str:
    if plan := plan_of(graph):
        return "\n".join(["flowchart TD", *_pipeline(plan)])
    drawing = _Drawing(graph)
    drawing.lines.append(f'    start(("start")) --> {drawing.flow(0, 1)}')
    return "\n".join(["flowchart TD", *drawing.lines])


def _pipeline(plan: Plan) -> Iterator[str]:
    """A solid arrow is a dependency, and a dotted arrow is one of an AnyOf. A dotted line leads to a job's child."""
    ids = {key: f"n{number}" for number, key in enumerate(plan)}
    children = defaultdict(list)
    for key in filter(None, plan):
        children[key.rpartition("/")[0]].append(key)

    def boxes(key: str, indent: str) -> Iterator[str]:
        spec, title = plan[key], _label(plan[key]["name"])
        if spec["kind"] == "pipeline":
            yield f'{indent}subgraph {ids[key]} ["{title}"]'
            yield from (each for child in children[key] for each in boxes(child, indent + "    "))
            yield f"{indent}end"
            return
        yield indent + ids[key] + ('(("{}"))' if spec["kind"] == "milestone" else '["{}"]').format(title)
        for child in children[key]:
            yield from boxes(child, indent)
            how = "child" if child in spec["children"] else "submits" if child in spec["submits"] else "trigger"
            yield f'{indent}{ids[key]} -.-|"{how}"| {ids[child]}'

    yield from boxes(ROOT, "    ")
    for number, (key, dependency, required) in enumerate(edges(plan)):
        if not required:
            facts = [f"same {name}" for name in dependency["same"]]
            facts += [f"within {timedelta(seconds=dependency['within'])}"] if dependency["within"] else []
            where = "missing" if dependency["search"] == "internal" else "external"
            yield f'    x{number}[/"{_label(", ".join([dependency["target"], where, *facts]))}"/]'
        words = ["or"] * plan[key]["any"] + [text for text in [wanted(dependency)] if text != "finish"]
        arrow = ("-.->" if plan[key]["any"] else "-->") + (f'|"{_label(", ".join(words))}"|' if words else "")
        yield from (f"    {source} {arrow} {ids[key]}" for source in [ids[each] for each in required] or [f"x{number}"])


def _label(text: str) -> str:
    """Anything that Mermaid could take for syntax, HTML, Markdown or a formula becomes an entity."""
    plain = (
        c if c.isalnum() or c in " ,.-" or (c == "_" and _inside_word(text, at)) else f"#{ord(c)};"
        for at, c in enumerate(text)
    )
    return "".join(plain) or " "


def _inside_word(text: str, at: int) -> bool:
    return text[at - 1 : at].isalnum() and text[at + 1 : at + 2].isalnum()


class _Drawing:
    """It numbers the elements, because a step's name may be one of Mermaid's keywords."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lines: list[str] = []
        self._ids = (f"n{number}" for number in itertools.count(1))

    def flow(self, index: int, depth: int) -> str:
        """Draw a flow, and return the id of its first element."""
        flow = self.graph["flows"][index]
        ids = {name: self._element(name, element, depth) for name, element in flow["nodes"].items()}
        for name, element in flow["nodes"].items():
            if "next" in element:
                self._add(depth, f"{ids[name]} --> {ids[element['next']]}")
            for transition in element.get("on", ()):
                target = self._target(transition, ids, depth)
                self._add(depth, f'{ids[name]} -->|"{_label(transition["pattern"])}"| {target}')
        return ids[flow["start"]]

    def _element(self, name: str, element: GraphElement, depth: int) -> str:
        spec = self.graph["steps"].get(name, {}) if "flows" not in element else {}
        inner = [spec["flow"]] if "flow" in spec else element.get("flows", [])
        if inner:
            return self._group("split" if name.startswith("split(") else name, inner, depth)
        element_id, title = next(self._ids), f"{name}, job {spec['job']}" if "job" in spec else name
        self._add(depth, element_id + _SHAPES.get(spec["kind"], '["{}"]').format(_label(title)))
        return element_id

    def _group(self, title: str, flows: list[int], depth: int) -> str:
        group_id = next(self._ids)
        self._add(depth, f'subgraph {group_id} ["{_label(title)}"]')
        for index in flows:
            self.flow(index, depth + 1)
        self._add(depth, "end")
        return group_id

    def _target(self, transition: Transition, ids: dict[str, str], depth: int) -> str:
        if transition["then"] == "to":
            return ids[transition["node"]]
        ending, title = next(self._ids), ", ".join(filter(None, [transition["then"], transition.get("exit_code")]))
        self._add(depth, f'{ending}(["{_label(title)}"])')
        if "node" in transition:
            self._add(depth, f'{ending} -.->|"restart"| {ids[transition["node"]]}')
        if "after" not in transition:
            return ending
        handler = self._group("before failing", [transition["after"]], depth)
        self._add(depth, f"{handler} --> {ending}")
        return handler

    def _add(self, depth: int, statement: str) -> None:
        self.lines.append("    " * depth + statement)
