"""The search on one mesh: least step time, subject to peak memory.

The peak is the largest of the memory at many points of the step. A multiplier prices the bytes at
each point that has been a plan's peak, which leaves a problem that elimination solves exactly, and a
lower bound. A small linear program over the plans found so far sets the multipliers, and splicing
two of those plans closes the gap between one that fits and one that does not.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from planner.cost.prices import Prices
from planner.model.backward import Trainer
from planner.model.graph import Graph
from planner.model.options import SearchOptions
from planner.plan.memory import Memory, measure
from planner.plan.plan import Plan
from planner.propagation.propagate import recomputable
from planner.search.live_bytes import Liveness, live_bytes
from planner.search.realise import realise
from planner.search.solver import Solver
from planner.search.space import Space
from planner.search.step_time import StepTime
from planner.search.terms import Assignment, Table, Terms

_GOOD_ENOUGH = 0.003
"""The gap at which the search stops."""
_PRICED_OUT = 0.0005
_MOST_POINTS, _MOST_ROUNDS, _MOST_PRICINGS = 6, 8, 12
_LEAN = 300.0
"""The leanest plan would take this many times the fastest plan's time to save all of its memory."""


@dataclass(eq=False)
class Candidate:
    plan: Plan
    memory: Memory

    @staticmethod
    def of(plan: Plan) -> "Candidate":
        return Candidate(plan, measure(plan))


class Search:
    def __init__(self, graph: Graph, prices: Prices, options: SearchOptions, deadline: float) -> None:
        self.graph, self.prices, self.deadline = graph, prices, deadline
        self.budget = int(options.memory or prices.cluster.usable_bytes)
        self.trainer = Trainer(graph, options.optimizer) if options.train else None
        self.blocks = recomputable(graph, options.recompute) if options.train else []
        self.always_recompute = options.recompute == "full"
        self.best: Candidate | None = None
        self.leanest: Candidate | None = None
        """Of those that do not depend on the budget, so that a budget of its peak can be met."""
        self.bound = 0.0
        self._steps: dict[tuple[bool, ...], Graph] = {}
        self._found: list[Assignment] = []
        self._points: dict[str, Terms] = {}
        self._slack: dict[str, float] = {}
        """What the terms of each point miss of the true peak."""

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def step(self, recomputed: Sequence[bool]) -> Graph:
        key = tuple(recomputed)
        if self.trainer and key not in self._steps:
            self._steps[key] = self.trainer.step([block for block, on in zip(self.blocks, key, strict=True) if on])
        return self._steps.get(key, self.graph)

    def offer(self, candidate: Candidate, *, lean: bool = False) -> bool:
        """Keep the candidate if it is the best so far. Returns whether it fits."""
        fits = candidate.memory.peak <= self.budget
        if fits and (not self.best or candidate.plan.step_time_us < self.best.plan.step_time_us):
            self.best = candidate
        if lean and (not self.leanest or candidate.memory.peak < self.leanest.memory.peak):
            self.leanest = candidate
        return fits

    def run(self) -> None:
        space = self.space = Space(self.graph, self.prices, self.trainer, self.blocks)
        self.time = StepTime(space)
        self._switches = [space.recompute[block[0]] for block in self.blocks]
        regathers = list(space.regather.values())
        scopes = [*(term.scope for term in self.time.terms), *self.time.scopes]
        self.solver = Solver(space.sizes, scopes, {*self._switches, *regathers})

        # With memory free, doing anything twice only costs time.
        self.solver.load(
            [self.time],
            dict.fromkeys(regathers, 0) | dict.fromkeys(self._switches, int(self.always_recompute)),
        )
        self.bound, values = self.solver.solve([1.0])
        self._found.append(values)
        fastest = self.evaluate(values)
        if self.offer(fastest, lean=True):
            return
        self._scale = fastest.memory.peak / max(fastest.plan.step_time_us, 1e-9)
        last = [node.name for node in fastest.plan.graph.nodes if node.forward][-1:]
        self._watch([self._peak_point(fastest), *last])
        for _ in range(_MOST_ROUNDS):
            if self.out_of_time or not self._improve() or self._is_close():
                break
        if not self.best:
            self._find_leanest(self._peak_point(fastest), last)
            for _ in range(_MOST_ROUNDS):
                if not self.best or self.out_of_time or self._is_close() or not self._improve():
                    break

    def _is_close(self) -> bool:
        return bool(self.best and self.best.plan.step_time_us <= self.bound * (1 + _GOOD_ENOUGH))

    def evaluate(self, values: Assignment) -> Candidate:
        return Candidate.of(realise(self.space, self.step([bool(values[s]) for s in self._switches]), values))

    @staticmethod
    def _peak_point(candidate: Candidate) -> str:
        """The forward or gradient op at the peak, or the nearest one."""
        nodes, position = candidate.plan.graph.nodes, int(np.argmax(candidate.memory.timeline)) // 2
        nearby = (*nodes[position:], *reversed(nodes[:position]))
        return next((node.name for node in nearby if node.phase == "forward" or node.op.gradient), "")

    @cached_property
    def liveness(self) -> list[Liveness]:
        return [Liveness(self.step([on] * len(self.blocks))) for on in (False, True)[: 1 + bool(self.blocks)]]

    def _watch(self, names: Sequence[str]) -> None:
        """Add the memory at these points to what is priced."""
        for name in names:
            if name not in self._points:
                self._points[name], self._slack[name] = live_bytes(self.space, self.liveness, name), 0.0
        fixed = dict.fromkeys(self._switches, 1) if self.always_recompute else {}
        self.solver.load([self.time, *self._points.values()], fixed)

    def _solve(self, prices: Table) -> tuple[float, Assignment]:
        """The least time plus priced memory. Whatever the prices, that less the budget's worth is a lower bound."""
        least, values = self.solver.solve([1.0, *prices])
        self.bound = max(self.bound, least - float(prices.sum()) * self.budget)
        self._found.append(values)
        return least, values

    def _find_leanest(self, first: str, last: Sequence[str]) -> None:
        watched = {first, *last}
        for _ in range(3):
            self._watch(sorted(watched))
            prices = np.array([name in watched for name in self._points]) * _LEAN / self._scale / len(watched)
            candidate = self.evaluate(self._solve(prices)[1])
            if self.offer(candidate, lean=True) or self._peak_point(candidate) in watched:
                break
            watched.add(self._peak_point(candidate))

    def _improve(self) -> bool:
        """Aim at the budget once, and learn from the true peak. Returns whether another try could do better."""
        limits = np.array([self.budget - slack for slack in self._slack.values()])
        mixed = self._price_memory(limits)
        if (values := self._splice(mixed, limits)) is None:
            return False
        if self.best and self.time.value(values) >= self.best.plan.step_time_us * (1 - _PRICED_OUT):
            return False
        candidate = self.evaluate(values)
        fits, point = self.offer(candidate), self._peak_point(candidate)
        if not fits and point not in self._points and len(self._points) < _MOST_POINTS:
            self._watch([point])
        modelled = {name: terms.value(values) for name, terms in self._points.items()}
        if fits:  # the allowances may have been too large
            self._slack = {
                name: min(slack, candidate.memory.peak - modelled[name]) for name, slack in self._slack.items()
            }
        else:
            point = point if point in modelled else max(modelled, key=modelled.__getitem__)
            self._slack[point] = max(self._slack[point], candidate.memory.peak - modelled[point])
        return True

    def _price_memory(self, limits: Table) -> list[Assignment]:
        """Column generation. Returns the plans that the best fractional mix is made of."""
        unit = self.time.value(self._found[0]) or 1.0
        columns: list[list[float]] = []
        for _ in range(_MOST_PRICINGS):
            columns += [
                [terms.value(v) for terms in (self.time, *self._points.values())] for v in self._found[len(columns) :]
            ]
            times, used = np.array(columns)[:, 0] / unit, np.array(columns)[:, 1:].T / self.budget
            # The last variable is memory over the limits, at a price that caps the multipliers.
            mix = linprog(
                np.r_[times, _LEAN * self.budget / self._scale / unit],
                np.c_[used, -np.ones(len(limits))],
                limits / self.budget,
                [[*np.ones(len(times)), 0.0]],
                [1.0],
            )
            mixed = [values for values, share in zip(self._found, mix.x[:-1], strict=True) if share > 1e-9]
            prices = np.maximum(-mix.ineqlin.marginals, 0) * unit / self.budget
            if self.out_of_time:
                break
            least, values = self._solve(prices)
            reached = self.time.value(values) + prices @ [terms.value(values) for terms in self._points.values()]
            if max(least, reached) - prices @ limits >= mix.fun * unit * (1 - _PRICED_OUT):
                break
        return mixed

    def _splice(self, mixed: Sequence[Assignment], limits: Table) -> Assignment | None:
        """The fastest plan within the limits that joins the start of one plan to the end of another."""
        best, least = None, np.inf
        pairs = [(a, b) for a in mixed for b in self._found if a is not b]
        for _ in range(3):
            before = least
            for left, right in (*pairs, *((b, a) for a, b in pairs)):
                times = self.time.along_splice(left, right)
                for terms, limit in zip(self._points.values(), limits, strict=True):
                    if times.min() < least:
                        times[terms.along_splice(left, right) > limit + 0.5] = np.inf
                if times[cut := int(np.argmin(times))] < least * (1 - 1e-9):
                    best, least = np.r_[left[:cut], right[cut:]], times[cut]
            if best is None or least == before or least <= self.bound * (1 + _GOOD_ENOUGH):
                break
            pairs = [(best, other) for other in self._found]
        return best
