"""Draws a job's flow, with each step coloured by its status."""

from collections.abc import Hashable, Mapping, Sequence

from batch_celery.flower.layout import Drawing, Edge, Shape, arrange, clip
from batch_celery.model.graph import Graph, GraphElement, Transition
from batch_celery.model.status import EXECUTING
from batch_celery.queries.timeline import Latest

_PADDING = 14.0
_HEADING = 26.0


def draw(graph: Graph, latest: Mapping[str, Latest], execution_id: int, states: Mapping[str, str]) -> Drawing:
    """`states` has the timeline's word for each step, so that the two agree."""
    latest = {
        name: step._replace(status=states.get(name, step.status)) if step.exit_code == EXECUTING else step
        for name, step in latest.items()
    }
    return _Painter(graph, latest, execution_id).flow(0)


def box(text: str, note: str, style: str) -> Drawing:
    width = max(96.0, len(clip(text)) * 7.9 + 26, len(clip(note)) * 6.4 + 26)
    return Drawing.of(Shape(0, 0, width, 48, style, clip(text), clip(note), f"{text}: {note}"))


def frame(heading: str, contents: Sequence[Drawing], style: str) -> Drawing:
    inner, y = Drawing(), _HEADING
    for content in contents:
        inner.place(content, _PADDING, y)
        y = inner.height + 10
    width = max(inner.width + _PADDING, len(clip(heading, 48)) * 6.6 + 2 * _PADDING)
    whole = Drawing.of(Shape(0, 0, width, y + 2, f"group {style}", clip(heading, 48), title=heading))
    whole.place(inner, 0, 0)
    return whole


class _Painter:
    def __init__(self, graph: Graph, latest: Mapping[str, Latest], execution_id: int) -> None:
        self.graph, self.latest, self.execution_id = graph, latest, execution_id

    def flow(self, index: int) -> Drawing:
        flow = self.graph["flows"][index]
        names = dict.fromkeys([flow["start"], *flow["nodes"]])
        boxes: dict[Hashable, Drawing] = {name: self._element(name, flow["nodes"][name]) for name in names}
        edges = []
        for name, element in flow["nodes"].items():
            if "next" in element:
                edges.append(Edge(name, element["next"]))
            for transition in element.get("on", ()):
                target: Hashable = (name, transition["pattern"])
                if transition["then"] == "to":
                    target = transition["node"]
                else:
                    boxes[target] = self._ending(transition)
                edges.append(Edge(name, target, transition["pattern"]))
                if transition["then"] == "stop":
                    edges.append(Edge(target, transition["node"], "on restart"))
        return arrange(boxes, edges)

    def _element(self, name: str, element: GraphElement) -> Drawing:
        if "flows" in element:
            return self._group("in parallel" if element["kind"] == "split" else "flow", element["flows"], "")
        spec, latest = self.graph["steps"][name], self.latest.get(name)
        if latest is None:
            note, style = f"{spec['kind']}, not run", "idle"
        else:
            note = latest.status if latest.exit_code == EXECUTING else latest.exit_code
            style = latest.status
            if latest.execution_id != self.execution_id:
                note, style = f"{note} in #{latest.execution_id}", f"{style} earlier"
        if "flow" in spec:
            return self._group(f"{name}: {note}", [spec["flow"]], style)
        return box(name, note, f"{element['kind']} {style}")

    def _ending(self, transition: Transition) -> Drawing:
        text = " ".join(filter(None, [transition["then"], transition.get("exit_code")]))
        if "after" in transition:
            return self._group(f"then {text}", [transition["after"]], "")
        return Drawing.of(Shape(0, 0, len(clip(text)) * 6.9 + 28, 26, "ending", clip(text), title=text))

    def _group(self, heading: str, flows: Sequence[int], style: str) -> Drawing:
        return frame(heading, [self.flow(index) for index in flows], style)
