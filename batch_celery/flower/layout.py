"""Lays a directed graph out in columns from left to right. It knows nothing about jobs."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

_COLUMN_GAP = 30.0
_ROW_GAP = 14.0
_LANE = 22.0
_LABEL_CHARACTER = 6.9


class Shape(NamedTuple):
    """A rectangle with up to two lines of text."""

    x: float
    y: float
    width: float
    height: float
    style: str
    text: str = ""
    note: str = ""
    title: str = ""
    link: str = ""


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    curved: bool = True
    downwards: bool = False

    @property
    def path(self) -> str:
        """For SVG's `d`."""
        moves = [self._move(*start, *end) for start, end in pairwise(self.points)]
        return " ".join([f"M{self.points[0][0]:g},{self.points[0][1]:g}", *moves])

    def _move(self, x0: float, y0: float, x: float, y: float) -> str:
        if not self.curved:
            return f"L{x:g},{y:g}"
        if self.downwards:
            return f"C{x0:g},{(y0 + y) / 2:g} {x:g},{(y0 + y) / 2:g} {x:g},{y:g}"
        return f"C{(x0 + x) / 2:g},{y0:g} {(x0 + x) / 2:g},{y:g} {x:g},{y:g}"


class Edge(NamedTuple):
    source: Hashable
    target: Hashable
    label: str = ""


@dataclass
class Drawing:
    width: float = 0.0
    height: float = 0.0
    shapes: list[Shape] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)

    @classmethod
    def of(cls, shape: Shape) -> "Drawing":
        return cls(shape.width, shape.height, [shape])

    def place(self, other: "Drawing", x: float, y: float) -> None:
        self.shapes += [shape._replace(x=shape.x + x, y=shape.y + y) for shape in other.shapes]
        self.lines += [line._replace(points=[(a + x, b + y) for a, b in line.points]) for line in other.lines]
        self.width, self.height = max(self.width, x + other.width), max(self.height, y + other.height)

    def transposed(self) -> "Drawing":
        shapes = [each._replace(x=each.y, y=each.x, width=each.height, height=each.width) for each in self.shapes]
        lines = [Line([(y, x) for x, y in line.points], line.curved, not line.downwards) for line in self.lines]
        return Drawing(self.height, self.width, shapes, lines)


def clip(text: str, limit: int = 32) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def rank_all(elements: Collection[Hashable], edges: Sequence[Edge]) -> dict[Hashable, int]:
    """Each element's column, from 0. Only an edge that closes a loop leads to no later column."""
    ranks = dict.fromkeys(elements, 0)
    order = {element: place for place, element in enumerate(_flow_order(elements, edges))}
    for edge in sorted((e for e in edges if order[e.source] < order[e.target]), key=lambda edge: order[edge.source]):
        ranks[edge.target] = max(ranks[edge.target], ranks[edge.source] + (2 if edge.label else 1))
    return ranks


def arrange(elements: Mapping[Hashable, Drawing], edges: Sequence[Edge]) -> Drawing:
    """The first element is the start. Edges that close a loop run back underneath."""
    boxes, ranks = dict(elements), rank_all(elements, edges)
    forward = sorted((e for e in edges if ranks[e.source] < ranks[e.target]), key=lambda edge: ranks[edge.source])

    # An edge gets an empty box in every column that it crosses, so that it never runs through a real one. The first of
    # them holds its label.
    routes, sources = [], defaultdict(list)
    for edge in forward:
        route = [edge.source]
        for rank in range(ranks[edge.source] + 1, ranks[edge.target]):
            stop = object()
            boxes[stop], ranks[stop] = _label(edge.label if len(route) == 1 else ""), rank
            route.append(stop)
        routes.append([*route, edge.target])
        for before, after in pairwise(routes[-1]):
            sources[after].append(before)

    columns = defaultdict(list)
    for element in boxes:
        columns[ranks[element]].append(element)
    middle: dict[Hashable, float] = {}
    sides: dict[Hashable, tuple[float, float]] = {}
    x = 0.0
    for rank in sorted(columns):
        level = {n: sum(middle[each] for each in sources[n]) / max(1, len(sources[n])) for n in columns[rank]}
        middle |= _spread(level, boxes)
        width = max(boxes[element].width for element in level)
        sides |= dict.fromkeys(level, (x, x + width))
        x += width + _COLUMN_GAP
    top = min(middle[element] - box.height / 2 for element, box in boxes.items())
    middle = {element: y - top for element, y in middle.items()}

    whole = Drawing()
    for element, box in boxes.items():
        whole.place(box, sides[element][0], middle[element] - box.height / 2)
    for source, *stops, target in routes:
        points = [(sides[source][0] + boxes[source].width, middle[source]), (sides[source][1], middle[source])]
        points += [(side, middle[stop]) for stop in stops for side in sides[stop]]
        whole.lines.append(Line([*points, (sides[target][0], middle[target])]))
    floors = {
        rank: max(middle[element] + boxes[element].height / 2 for element in column) for rank, column in columns.items()
    }
    for edge in (edge for edge in edges if ranks[edge.source] >= ranks[edge.target]):
        (left, _), (start, end) = sides[edge.target], sides[edge.source]
        crossed = range(ranks[edge.target], ranks[edge.source] + 1)
        lane = _LANE + max(floors[rank] for rank in crossed)
        floors |= dict.fromkeys(crossed, lane)
        out, back = middle[edge.source] + 12, middle[edge.target] + 12
        points = [(start + boxes[edge.source].width, out), (end + 9, out), (end + 9, lane), (left - 12, lane)]
        whole.lines.append(Line([*points, (left - 12, back), (left, back)], curved=False))
        label = _label(edge.label)
        whole.place(label, max(0, (left + end - label.width) / 2), lane - label.height / 2)
    return whole


def arrange_downwards(elements: Mapping[Hashable, Drawing], edges: Sequence[Edge]) -> Drawing:
    """The same in rows, for a narrow screen. The edges must have no labels."""
    return arrange({name: each.transposed() for name, each in elements.items()}, edges).transposed()


def _label(text: str) -> Drawing:
    if not text:
        return Drawing(0, 8)
    return Drawing.of(Shape(0, 0, len(clip(text)) * _LABEL_CHARACTER + 12, 18, "label", clip(text), title=text))


def _spread(level: Mapping[Hashable, float], boxes: Mapping[Hashable, Drawing]) -> dict[Hashable, float]:
    """Put the boxes of one column as near to their wanted heights as they can be without touching."""
    placed, floor = {}, float("-inf")
    for element in sorted(level, key=level.__getitem__):
        placed[element] = max(level[element], floor + boxes[element].height / 2)
        floor = placed[element] + boxes[element].height / 2 + _ROW_GAP
    pushed = sum(placed[element] - level[element] for element in level) / len(level)
    return {element: y - pushed for element, y in placed.items()}


def _flow_order(elements: Collection[Hashable], edges: Sequence[Edge]) -> list[Hashable]:
    """Reverse postorder, in which only the edges that close a loop point backwards. Iterative, for long flows."""
    targets = defaultdict(list)
    for edge in edges:
        targets[edge.source].append(edge.target)
    seen, finished = set(), []
    stack: list[tuple[Hashable, Iterator[Hashable]]] = [(None, iter(elements))]
    while stack:
        _, rest = stack[-1]
        following = next((each for each in rest if each not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(targets[following])))
    return finished[-2::-1]
