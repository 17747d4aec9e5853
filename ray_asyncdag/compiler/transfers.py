"""Adds the steps that move tensors between devices, in one order for all actors.

A transfer blocks both of its ends, so it must not stand between calls that could run side by side.
Calls are therefore sorted into levels, each of which depends only on earlier ones, and a level's
transfers come after all its calls.
"""

import functools
import graphlib
import itertools
from collections import Counter, defaultdict
from dataclasses import replace

from ray_asyncdag.compiler.channels import ChannelFacts, Choice, Chooser
from ray_asyncdag.compiler.depths import depths
from ray_asyncdag.compiler.plan import DRIVER, Nested, Operand, Plan, Result, Step, Value
from ray_asyncdag.compiler.tensor_plan import (
    Action,
    Announce,
    Assemble,
    Channel,
    Collective,
    Leg,
    Ready,
    Receive,
    Reduce,
    Route,
    TensorHint,
    Transmit,
    Vote,
)


def add_transfers(plan: Plan, facts: ChannelFacts) -> Plan:
    has_collectives = any(step.action for step in plan.steps)
    if not plan.hints and not has_collectives:
        return plan
    if facts.uses_gloo:
        plan = replace(plan, hints={v: replace(h, device="cpu") for v, h in plan.hints.items()})
    rewriter = _Rewriter(plan, facts)
    # Rewriting is what refuses a collective in an unordered graph.
    if plan.is_ordered or has_collectives:
        return rewriter.rewrite()
    # Nothing goes between devices in an unordered graph, so its steps keep their numbers.
    return replace(plan, routes=tuple(rewriter.routes))


def _levels(plan: Plan) -> list[list[Step]]:
    """All ranks of a collective count as one vertex."""

    def vertex(step: Step) -> object:
        return step.action or step.id

    earlier: dict[object, set[object]] = defaultdict(set)
    for step in plan.steps:
        sources = (plan.steps[v.step] for v in step.reads() if isinstance(v, Result))
        earlier[vertex(step)].update(map(vertex, sources))
    for steps in plan.steps_by_process().values():
        for first, second in itertools.pairwise(steps):
            earlier[vertex(second)].add(vertex(first))
    try:
        level_of = depths(earlier)
    except graphlib.CycleError:
        raise ValueError(
            "The graph would deadlock: its actors reach their collectives in different orders. "
            "Bind each actor's methods and collectives through one handle."
        ) from None
    levels: list[list[Step]] = [[] for _ in range(max(level_of.values(), default=-1) + 1)]
    for step in plan.steps:
        levels[level_of[vertex(step)]].append(step)
    return levels


class _Rewriter:
    def __init__(self, plan: Plan, facts: ChannelFacts) -> None:
        self._plan = plan
        self._chooser, self._overlaps = Chooser(plan, facts), facts.overlaps
        self._steps: list[Step] = []
        self.routes: list[Route] = []
        self._hints: dict[Value, TensorHint] = {}
        self._transfers = itertools.count()
        self._new_ids: dict[int, int] = {}
        # For a value and a reader, the parts that have arrived, and the steps yet to read it.
        self._arrived: dict[tuple[Value, int], list[Operand]] = {}
        self._reads_left = Counter((v, step.process) for step in plan.steps for v in step.reads())
        self._on_devices = self._choose_channels()
        ends = (
            [plan.writer_of(value), *readers] for value, (_, readers) in self._on_devices.items()
        )
        self._peers = sorted({process for processes in ends for process in processes})

    def _choose_channels(self) -> dict[Value, tuple[Choice, list[int]]]:
        plan = self._plan
        readers: dict[Value, set[int]] = defaultdict(set)
        for value, process in self._reads_left:
            readers[value].add(process)
        chosen, outputs = {}, set(plan.outputs)
        for value, hint in plan.hints.items():
            writer = plan.writer_of(value)
            source = plan.name_of(value.step) if isinstance(value, Result) else str(value)
            for processes in (
                sorted(readers[value] - {writer}),
                [DRIVER] if value in outputs else [],
            ):
                if not processes:
                    continue
                choice = self._chooser.choose(hint, writer, processes)
                self.routes.append(Route(source, tuple(processes), choice.channel, choice.reason))
                if choice.channel is not Channel.MESSAGE:
                    chosen[value] = choice, processes
        return chosen

    def rewrite(self) -> Plan:
        for level in _levels(self._plan):
            announced: list[tuple[Result, int]] = []
            collectives: dict[Collective, list[Step]] = defaultdict(list)
            for step in level:
                if isinstance(step.action, Collective):
                    collectives[step.action].append(step)
                else:
                    operands = self._operands(step)
                    self._new_ids[step.id] = len(self._steps)
                    self._steps.append(
                        replace(
                            step,
                            id=len(self._steps),
                            operands=operands,
                            awaits=tuple(map(self._renumbered, step.awaits)),
                        )
                    )
                    announced += self._announce(step)
            for collective, ranks in collectives.items():
                self._add_collective(collective, ranks)
                announced += [each for step in ranks for each in self._announce(step)]
            for value, announcement in announced:
                self._add_transfer(value, announcement)
        return replace(
            self._plan,
            steps=tuple(self._steps),
            outputs=tuple(map(self._renumbered, self._plan.outputs)),
            hints={self._renumbered(v): hint for v, hint in self._plan.hints.items()} | self._hints,
            routes=tuple(self.routes),
            groups=self._chooser.groups,
        )

    def _add(
        self, process: int, name: str, action: Action, operands: list[Operand], returns: int = 1
    ) -> int:
        self._steps.append(
            Step(
                len(self._steps), process, name, tuple(operands), num_returns=returns, action=action
            )
        )
        return len(self._steps) - 1

    def _renumbered(self, value: Value) -> Value:
        return (
            replace(value, step=self._new_ids[value.step]) if isinstance(value, Result) else value
        )

    def _operands(self, step: Step) -> tuple[Operand, ...]:
        @functools.cache
        def local(value: Value) -> Value:
            key = value, step.process
            if key not in self._arrived:
                return self._renumbered(value)
            self._reads_left[key] -= 1
            # As late as possible, so that an overlapped transfer has time to finish.
            action = Assemble(is_last=not self._reads_left[key])
            return Result(self._add(step.process, "assemble", action, self._arrived[key]))

        return tuple(
            replace(operand, parts=tuple(map(local, operand.parts)))
            if isinstance(operand, Nested)
            else local(operand)
            for operand in step.operands
        )

    def _legs(self, value: Result) -> tuple[Leg, ...]:
        choice, readers = self._on_devices[value]
        return tuple(self._chooser.legs(choice, self._plan.writer_of(value), readers, self._peers))

    def _announce(self, step: Step) -> list[tuple[Result, int]]:
        announced = []
        for value in filter(self._on_devices.__contains__, step.results()):
            action = Announce(self._legs(value)[0].group, self._plan.hints[value])
            name = f"{step.method}:announce"
            announced.append(
                (value, self._add(step.process, name, action, [self._renumbered(value)], 3))
            )
        return announced

    def _add_transfer(self, value: Result, announcement: int) -> None:
        descriptions, rest, buffers = (Result(announcement, index) for index in range(3))
        transfer, legs = next(self._transfers), self._legs(value)
        source = self._plan.steps[value.step]
        groups = self._chooser.groups
        readers = [(groups[leg.group].processes[rank], leg) for leg in legs for rank in leg.readers]
        ready: list[Operand] = []
        # These queue a wait for the peer on the compute stream. That peer may first be waiting for
        # a plain call that needs this stream, so no end begins before all are about to.
        if not self._overlaps and groups[legs[0].group].channel not in (Channel.IPC, Channel.GLOO):
            for process in [source.process, *(process for process, _ in readers)]:
                ready.append(Result(self._add(process, "ready", Ready(), [descriptions])))
        name = f"{source.method}:transmit"
        correction = Result(
            self._add(source.process, name, Transmit(transfer, legs), [buffers, *ready])
        )
        self._hints[correction] = TensorHint("shm", device="cpu")
        for process, leg in readers:
            receive = self._add(process, "receive", Receive(transfer, leg), [descriptions, *ready])
            self._arrived[value, process] = [rest, Result(receive), correction]

    def _add_collective(self, collective: Collective, ranks: list[Step]) -> None:
        choice, group = self._chooser.choose_for_collective(collective)
        self.routes.append(Route(collective.kind, group.processes, choice.channel, choice.reason))
        ranks.sort(key=lambda step: group.processes.index(step.process))
        name, votes = collective.kind, []
        for rank, step in enumerate(ranks):
            vote = Vote(group.id, rank, collective)
            votes.append(self._add(step.process, f"{name}:vote", vote, [*self._operands(step)], 2))
        reduce = Reduce(next(self._transfers), group.id, collective)
        for step, own in zip(ranks, votes, strict=True):
            operands: list[Operand] = [Result(own, 1), *map(Result, votes)]
            self._new_ids[step.id] = self._add(
                step.process, name, reduce, operands, step.num_returns
            )
            self._steps[-1] = replace(self._steps[-1], tested=step.tested)
