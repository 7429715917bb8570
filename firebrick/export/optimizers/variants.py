"""Sorts a step's paths by the moments that they use, and merges each sort into one expression."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import Untraceable, can_hold, conditions_of, opposite
from firebrick.export.optimizers.expressions import Expression, Source
from firebrick.export.optimizers.merging import Merger
from firebrick.export.optimizers.paths import Layout, Path, explain, final_value, note
from firebrick.export.optimizers.rule import Condition
from firebrick.export.optimizers.stand_in import Kind, Slot, Subject, describe, input_of

Results = list[Expression]


class Merged(NamedTuple):
    moments: tuple[str, ...]
    when: list[list[Condition]]
    results: Results  # the weight, the moments, and last the gradient if the step writes that


class Step:
    """All the paths of a step, as expressions."""

    def __init__(self, subject: Subject, paths: list[Path]) -> None:
        # The order in which things were found depends on the settings, and the rule must not.
        subject.kinds = dict(sorted(subject.kinds.items()))
        paths = sorted(paths, key=lambda path: (len(path.layout), sorted(path.layout)))
        self._subject, self._paths, self._merge = subject, paths, Merger()
        self._good = [path for path in paths if path.outcome]
        self.moments = [slot for slot, kind in subject.kinds.items() if kind.shape is not None]
        gradients = (path.outcome.gradient for path in paths if path.outcome)
        self._writes_gradient = any(each.op is not ex.INPUT for each in gradients)
        sorts = self._sorts()
        # Whoever runs a variant takes all of its moments to exist afterwards. One that may not has
        # a scalar that says so.
        self.late = {
            slot: ("state", f"{slot[1]} exists")
            for moments, _, own in sorts
            for slot in moments
            if any(path.outcome and slot not in path.outcome.slots for path in own)
        }
        self.written = {slot: self._written(slot) for slot in subject.kinds.keys() - self.moments}
        self.written |= {flag: self._exists_after(slot) for slot, flag in self.late.items()}
        self.fails = self._fails()
        self.variants = [
            Merged(
                tuple(key for _, key in moments),
                when,
                self._merged(own, partial(self._results, moments=moments)),
            )
            for moments, when, own in sorts
        ]

    def _merged(self, paths: list[Path], results: Callable[[Path], Results]) -> Results:
        """The results of whichever path is taken. If it is none of these, any of them."""
        layouts: dict[Layout, list[Path]] = {}
        for path in paths:
            layouts.setdefault(path.layout, []).append(path)
        *others, merged = (self._tree(each, 0, results) for each in layouts.values())
        for layout, own in reversed(list(zip(layouts, others, strict=False))):
            condition = self._has_layout(layout)
            merged = [self._merge(condition, a, b) for a, b in zip(own, merged, strict=True)]
        return merged

    def _tree(self, paths: list[Path], depth: int, results: Callable[[Path], Results]) -> Results:
        if len(paths) == 1:
            return results(paths[0])
        condition = list(paths[0].run.decisions)[depth]
        sides = [[p for p in paths if p.run.decisions[condition] is side] for side in (True, False)]
        if not all(sides):
            return self._tree(paths, depth + 1, results)
        yes, no = (self._tree(side, depth + 1, results) for side in sides)
        return [self._merge(condition, a, b) for a, b in zip(yes, no, strict=True)]

    def _has_layout(self, layout: Layout) -> Expression:
        tests = []
        for slot in self._subject.kinds:
            if slot in self.moments and slot not in self.late:
                exists = ex.compare("!=", ex.scalar_input(Source("exists", slot[1])), ex.ZERO)
            else:
                exists = ex.compare(
                    "==", *[ex.scalar_input(Source(*self.late.get(slot, slot)))] * 2
                )
            tests.append(exists if slot in layout else ex.negation(exists))
        return reduce(ex.both, tests, ex.TRUE)

    def _written(self, slot: Slot) -> Results:
        def results(path: Path) -> Results:
            assert path.outcome is not None
            values = path.outcome.slots[slot][0] if slot in path.outcome.slots else (ex.NAN,)
            return [final_value(self._subject, slot, each) for each in values]

        merged = self._merged(self._good, results)
        if not all(each.is_scalar for each in merged):
            if slot in self._subject.constants:
                raise Untraceable(f"sets {describe(slot)} only for some values of a tensor")
            note(self._subject, slot, Kind(float, torch.float64, ()))
        return merged

    def _exists_after(self, slot: Slot) -> Results:
        def results(path: Path) -> Results:
            return [ex.ONE if path.outcome and slot in path.outcome.slots else ex.NAN]

        if not (merged := self._merged(self._good, results))[0].is_scalar:
            raise Untraceable(f"makes {describe(slot)} only for some values of a tensor")
        return merged

    def _fails(self) -> Expression:
        (fails,) = self._merged(self._paths, lambda p: [p.run.fails if p.outcome else ex.TRUE])
        if not fails.is_scalar:
            errors = [path.error for path in self._paths if path.error]
            if errors:
                raise Untraceable(f"raises for some values of a tensor: {explain(errors[-1])}")
            # Arithmetic that only some data leads to gives infinities, as it does on tensors.
            fails = ex.FALSE
        layouts = dict.fromkeys(path.layout for path in self._paths)
        return ex.either(fails, ex.negation(reduce(ex.either, map(self._has_layout, layouts))))

    def _results(self, path: Path, moments: list[Slot]) -> Results:
        assert path.outcome is not None
        return self._tensors(path, moments) + [path.outcome.gradient] * self._writes_gradient

    def _tensors(self, path: Path, moments: list[Slot]) -> Results:
        assert path.outcome is not None
        subject, slots = self._subject, path.outcome.slots
        return [path.outcome.weight] + [
            final_value(subject, slot, slots[slot][0][0])
            if slot in slots
            else final_value(subject, slot, ex.ZERO)
            if slot in path.layout
            else input_of(slot, subject.kinds[slot])
            for slot in moments
        ]

    def _used(self, path: Path) -> frozenset[Slot]:
        """The moments that a path reads, writes, makes or deletes."""
        assert path.outcome is not None
        weight, *values = self._tensors(path, self.moments)
        changed = {
            slot: value
            for slot, value in zip(self.moments, values, strict=True)
            if value is not input_of(slot, self._subject.kinds[slot])
            or (slot in path.layout) != (slot in path.outcome.slots)
        }
        sources = ex.sources_of([weight, *changed.values(), *path.run.decisions])
        return frozenset(changed) | ({source[:2] for source in sources} & set(self.moments))

    def _sorts(self) -> list[tuple[list[Slot], list[list[Condition]], list[Path]]]:
        """Each set of moments in use, the settings under which it is, and its paths."""

        def settled(path: Path) -> list[Condition]:
            found = conditions_of(path.run.decisions)
            return [each for each in found if ("group", each[0]) not in self._subject.kinds]

        conditions = {path: settled(path) for path in self._good}
        cases = {(frozenset(conditions[path]), self._used(path)) for path in self._good}
        questions = sorted({min(x, opposite(x)) for each, _ in cases for x in each})
        whens: dict[frozenset[Slot], list[list[Condition]]] = {}
        for when, used in _flattened(_sorted_by_moments(list(cases), questions, [])):
            whens.setdefault(used, []).append(when)
        sorts = []
        for used, options in sorted(whens.items(), key=lambda x: (len(x[0]), sorted(x[0]))):
            moments = [slot for slot in self.moments if slot in used]
            paths = [p for p in self._good if any(can_hold(conditions[p] + x) for x in options)]
            sorts.append((moments, options, paths))
        return sorts


def _sorted_by_moments(cases: list[Any], questions: list[Condition], known: list[Condition]) -> Any:
    """A decision tree of (condition, tree, tree), whose leaves are the sets of moments in use."""
    sets = {used for _, used in cases}
    if len(sets) <= 1 or not questions:
        return frozenset().union(*sets) if sets else None
    sides = []
    for answer in (questions[0], opposite(questions[0])):
        given = [*known, answer]
        related = [each for each in given if each[:2] == answer[:2]]
        possible = [
            case
            for case in cases
            if can_hold(related + [each for each in case[0] if each[:2] == answer[:2]])
        ]
        sides.append(_sorted_by_moments(possible, questions[1:], given))
    if sides[0] is None or sides[1] is None or sides[0] == sides[1]:
        return sides[1] if sides[0] is None else sides[0]
    return questions[0], *sides


def _flattened(tree: Any) -> list[tuple[list[Condition], frozenset[Slot]]]:
    if isinstance(tree, frozenset):
        return [([], tree)]
    sides = ((tree[0], tree[1]), (opposite(tree[0]), tree[2]))
    return [([answer, *when], used) for answer, side in sides for when, used in _flattened(side)]
