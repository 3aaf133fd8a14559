"""Draws a pipeline's members. Where there are too many, those of one stage that have the same status share a box."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from batch_celery.flower import flow
from batch_celery.flower.layout import Drawing, Edge, arrange, arrange_downwards, rank_all
from batch_celery.pipelines import MemberExecution, MemberState
from batch_celery.pipelines.rules import standing

_IN_FULL = 40
"""Up to this many members are each drawn, with nested pipelines as frames."""
_ALIKE = 3
"""Otherwise, up to this many of a stage and a status keep boxes of their own."""
_STAGES = 5
"""And this many stages are told apart. Those before and after are folded into one each."""
_EXTERNAL = 4

Link = Callable[..., str]
"""Gives the address of the pipeline's page with this query."""


class Group(NamedTuple):
    first: int
    last: int
    """Its stages."""
    status: str


def style(member: MemberExecution) -> str:
    """The class that gives a member its colour."""
    if member.status in (standing.RUNNING, standing.QUEUED):
        return member.status
    if member.needs_help or member.failure:
        return "FAILED"
    if member.skipped or member.status in (standing.WAITING, MemberState.CANCELLED):
        return "idle"
    return "FAILED" if member.state is not MemberState.FINAL and not member.suspended else "FINAL"


class Tree:
    """A run's members, parents before children."""

    def __init__(self, members: Sequence[MemberExecution]) -> None:
        self.at = {member.path: member for member in members}
        self.children: defaultdict[str | None, list[MemberExecution]] = defaultdict(list)
        for member in members:
            self.children[member.parent].append(member)

    def below(self, path: str) -> list[MemberExecution]:
        return [each for child in self.children[path] for each in (child, *self.below(child.path))]

    def tops(self, parent: str) -> dict[str | None, str]:
        """For each descendant, the child that it is or lies in."""
        return {each.path: top.path for top in self.children[parent] for each in (top, *self.below(top.path))}

    def edges(self, parent: str) -> list[tuple[str, str]]:
        """Between one member's children. A dependency that reaches inside one of them counts as that child's."""
        tops = self.tops(parent)
        pairs = (
            (tops[dependency.required], tops[member.path])
            for member in self.below(parent)
            for dependency in member.dependencies
            if dependency.declared_by == member.path and dependency.required in tops
        )
        return [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]

    def stages(self, parent: str) -> dict[str, int]:
        """A child's stage is one more than the highest among those that it depends on."""
        nodes = [child.path for child in self.children[parent]]
        ranks = rank_all(nodes, [Edge(*pair) for pair in self.edges(parent)])
        return {path: 1 + ranks[path] for path in nodes}


class Painter:
    def __init__(self, tree: Tree, link: Link, execution_link: Callable[[int], str], *, downwards: bool) -> None:
        self.tree, self.link, self.execution_link = tree, link, execution_link
        self._arrange = arrange_downwards if downwards else arrange

    def inside(self, parent: str) -> Drawing:
        return self._in_full(parent) if len(self.tree.below(parent)) <= _IN_FULL else self._folded(parent)

    def around(self, member: MemberExecution) -> Drawing:
        """A member between what it requires and what requires it."""
        boxes: dict[Hashable, Drawing] = {member.path: self._box(member, member.path, "chosen")}
        edges = self._add_external(boxes, [member], lambda each: each.path)
        for side, neighbours in (("before", required_by(self.tree, member)), ("after", requiring(self.tree, member))):
            alike = defaultdict(list)
            for each in neighbours:
                alike[each.status].append(each)
            for status, group in alike.items():
                drawn: dict[Hashable, Drawing] = {(side, each.path): self._box(each, each.path) for each in group}
                if len(group) > _ALIKE:
                    drawn = {
                        (side, status): self._stack(group, self.link(member=member.path, side=side, status=status))
                    }
                boxes |= drawn
                edges += [Edge(key, member.path) if side == "before" else Edge(member.path, key) for key in drawn]
        return self._arrange(boxes, edges)

    def _in_full(self, parent: str) -> Drawing:
        boxes: dict[Hashable, Drawing] = {}
        for member in self.tree.children[parent]:
            name = member.path.removeprefix(f"{parent}/")
            if self.tree.children[member.path]:
                frame = flow.frame(f"{name}: {_note(member)}", [self._in_full(member.path)], style(member))
                boxes[member.path] = _linked(frame, self.link(member=member.path))
            else:
                boxes[member.path] = self._box(member, name)
        edges = self._add_external(boxes, self.tree.children[parent], lambda each: each.path)
        return self._arrange(boxes, [*edges, *(Edge(*pair) for pair in self.tree.edges(parent))])

    def _folded(self, parent: str) -> Drawing:
        children, stages = self.tree.children[parent], self.tree.stages(parent)
        urgent = [each for each in children if style(each) == "FAILED"]
        unsettled = urgent or [each for each in children if not each.state.is_closed]
        highest = max(stages.values())
        start = max(1, min(min((stages[each.path] for each in unsettled), default=1) - 1, highest - _STAGES + 1))
        groups = defaultdict(list)
        for member in children:
            first = last = stages[member.path]
            if first < start:
                first, last = 1, start - 1
            elif first >= start + _STAGES:
                first, last = start + _STAGES, highest
            groups[Group(first, last, member.status)].append(member)

        boxes: dict[Hashable, Drawing] = {}
        keys: dict[str, Hashable] = {}
        for group, members in sorted(groups.items(), key=lambda each: each[0].first):
            if len(members) > _ALIKE:
                boxes[group] = self._stack(members, self.link(member=parent, **group._asdict()))
                keys |= dict.fromkeys((each.path for each in members), group)
            else:
                boxes |= {each.path: self._box(each, each.path.removeprefix(f"{parent}/")) for each in members}
                keys |= {each.path: each.path for each in members}
        columns = {each.path: group.first for group, members in groups.items() for each in members}
        edges = self._add_external(boxes, children, lambda each: keys[each.path])
        edges += [Edge(keys[a], keys[b]) for a, b in self.tree.edges(parent) if columns[a] < columns[b]]
        return self._arrange(boxes, list(dict.fromkeys(edges)))

    def _add_external(
        self,
        boxes: dict[Hashable, Drawing],
        members: Iterable[MemberExecution],
        key_of: Callable[[MemberExecution], Hashable],
    ) -> list[Edge]:
        """Add a box for each run outside the pipeline that these depend on, the unmet first."""
        dependents = defaultdict(list)
        for member in members:
            for each in member.dependencies:
                if each.external and each.declared_by == member.path and not each.ignored:
                    dependents[each.state == "FULFILLED", each.name, each.execution_id or 0].append(key_of(member))
        edges = []
        for key in sorted(dependents)[:_EXTERNAL]:
            is_met, name, execution_id = key
            note = f"outside, #{execution_id}" if execution_id else "outside"
            box = flow.box(name, note, f"earlier {'FINAL' if is_met else 'idle'}")
            boxes[key] = _linked(box, self.execution_link(execution_id) if execution_id else "")
            edges += [Edge(key, target) for target in dict.fromkeys(dependents[key])]
        return edges

    def _box(self, member: MemberExecution, name: str, mark: str = "") -> Drawing:
        inside = len(self.tree.below(member.path))
        note = f"{_note(member)}, {inside:,} inside" if inside else _note(member)
        box = flow.box(name or member.name, note, f"member {style(member)} {mark}".rstrip())
        return _linked(box, self.link(member=member.path))

    def _stack(self, members: Sequence[MemberExecution], link: str) -> Drawing:
        box = flow.box(f"{len(members):,} members", members[0].status, f"stack {style(members[0])}")
        return _linked(box, f"{link}#members")


def required_by(tree: Tree, member: MemberExecution) -> list[MemberExecution]:
    paths = dict.fromkeys(each.required for each in member.dependencies)
    return [tree.at[path] for path in paths if path in tree.at]


def requiring(tree: Tree, member: MemberExecution) -> list[MemberExecution]:
    return [
        other
        for other in tree.at.values()
        if any(each.required == member.path and each.declared_by == other.path for each in other.dependencies)
    ]


def _note(member: MemberExecution) -> str:
    if member.suspended:
        return f"{member.status}, suspended"
    return f"{member.status} to rerun" if member.failure and member.status == standing.WAITING else member.status


def _linked(drawing: Drawing, link: str) -> Drawing:
    drawing.shapes[0] = drawing.shapes[0]._replace(link=link)
    return drawing
