"""What must hold within a stored program before the runtime may turn it into addresses and launches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from strata_compile.formats.graph import memory
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.operators import (
    Attend,
    Index,
    ModelGraph,
    Ngrams,
    Paged,
    Recurrent,
    weights_of,
)
from strata_compile.formats.graph.weights import all_weights
from strata_compile.formats.kernels.launch import Kernel
from strata_compile.formats.kernels.program import Argument, DenseKernel, ExpertsCall, Launch, Program, Regime
from strata_compile.formats.kernels.scratch import workspace_row_bytes
from strata_compile.formats.model import Model

_OF_THE_HEAD = (
    "head",
    "sampling",
    "seen",
    "allowed",
    "bias",
    "chosen",
    "histories",
    "history_tokens",
    "matches",
)


def program_misfit(program: Program, model: Model, graph: ModelGraph) -> str | None:
    """Why the runtime could not go by this program, as a clause."""
    return next(_faults(program, model, graph), None)


def _faults(program: Program, model: Model, graph: ModelGraph) -> Iterator[str]:
    names = {kernel.name for kernel in program.kernels}
    yield from (f"{each.name[:80]!r} cannot be launched" for each in program.kernels if not _launchable(each))
    if len(names) < len(program.kernels):
        yield "it lists a kernel twice"
    regimes = set(get_args(Regime))
    endings = [*program.heads.values(), program.greedy, program.sampled, (program.match,)]
    few_rows, drafts = [set(program.heads)], list[Sequence[Launch | ExpertsCall]]()
    if drafting := program.drafting:
        endings += [*drafting.heads.values(), drafting.greedy, (drafting.first_accept, drafting.later_accept)]
        few_rows += [set(drafting.heads), set(drafting.layers)]
        drafts += drafting.layers.values()
    is_whole = all(endings) and (drafting is None) == (draft_of(graph) is None)
    if (
        set(program.bodies) != regimes
        or any(each != regimes - {"prompt"} for each in few_rows)
        or not is_whole
    ):
        yield "it lacks some of its launches"
    if program.lay_out not in names:
        yield f"it lacks the kernel {program.lay_out[:80]!r}"
    if any(launch.layer != graph.layer_count for ending in endings for launch in ending):
        yield "a launch of its head is in another layer"

    bounds, layers = _Bounds(model, graph), range(model.layer_count)
    with_experts, always = [layer.index for layer in model.layers], len(model.trunk.layers)
    for body in program.bodies.values():
        yield from _body_faults(body, layers, with_experts[:always], bounds)
    for draft in drafts:
        yield from _body_faults(draft, layers[-1:], with_experts[always:], bounds)
    counts: dict[str, int] = {}
    for launch in (each for steps in (*program.bodies.values(), *drafts, *endings) for each in steps):
        if not isinstance(launch, Launch):
            continue
        if launch.kernel not in names:
            yield f"it lacks the kernel {launch.kernel[:80]!r}"
        if counts.setdefault(launch.kernel, len(launch.arguments)) != len(launch.arguments):
            yield f"launches of {launch.kernel} differ in their count of arguments"
        for argument in launch.arguments:
            if not bounds.allows(launch.layer, argument):
                yield f"{launch.kernel} in layer {launch.layer} is given {argument}, which is out of bounds"


def _launchable(kernel: DenseKernel) -> bool:
    return all(
        min(side.times, side.per) > 0
        and Kernel(kernel.name, side.times, kernel.threads, kernel.shared_bytes).launchable
        for side in kernel.grid
    )


def _body_faults(
    body: Sequence[Launch | ExpertsCall], wanted: range, with_experts: list[int], bounds: "_Bounds"
) -> Iterator[str]:
    layers, calls = [step.layer for step in body], [step for step in body if isinstance(step, ExpertsCall)]
    if layers != sorted(layers) or set(layers) != set(wanted):
        yield "its layers are not the model's"
    if [call.layer for call in calls] != with_experts:
        yield "its calls of the experts are not the model's"
    for place, call in enumerate(body):
        if not isinstance(call, ExpertsCall):
            continue
        before = body[max(place - call.beside, 0) : place]
        if sum(isinstance(each, Launch) and each.layer == call.layer for each in before) != call.beside:
            yield f"the experts of layer {call.layer} cannot have {call.beside} launches beside them"
        offsets = call.x, call.ids, call.weights, call.y, call.workspace, call.addend
        if not all(each is None or bounds.allows(call.layer, ("values", each)) for each in offsets):
            yield f"the experts of layer {call.layer} are given a buffer that is out of bounds"


class _Bounds:
    """What any card that runs a layer has allocated."""

    def __init__(self, model: Model, graph: ModelGraph) -> None:
        row_bytes, self._head = workspace_row_bytes(model), graph.layer_count
        pools = memory.pools(graph, row_bytes)
        self._starts = {
            space: {*pool.values.values(), *(offset for step in pool.temporaries for offset in step)}
            for space, pool in (("values", pools.body), ("head", pools.head))
        }
        self._sizes = memory.fixed_bytes(graph, range(graph.layer_count), row_bytes)
        numbers = {weight: n for n, weight in enumerate(all_weights(graph.operators))}
        self._own: dict[int, set[Argument]] = defaultdict(set)
        for operator in graph.operators:
            own = self._own[operator.layer]
            if isinstance(operator, Ngrams):
                own.add(("ngrams", 0))
            else:
                own |= {("weight", numbers[weight]) for weight in weights_of(operator)}
            if isinstance(operator, Paged | Recurrent):
                own.add(("cache", operator.out))
            if isinstance(operator, Attend) and operator.lender is not None:
                own.add(("cache", operator.lender))
            if isinstance(operator, Paged):
                own.add(("pages", operator.sliding_window or 0))
            if isinstance(operator, Recurrent):
                own.add(("states", 0))
            if isinstance(operator, Index):
                own.add(("scores", 0))

    def allows(self, layer: int, argument: Argument) -> bool:
        space, number = argument
        if space in _OF_THE_HEAD and layer != self._head:
            return False
        if space in ("weight", "cache", "pages", "states", "scores", "ngrams"):
            return argument in self._own[layer]
        if space in self._starts:
            return number in self._starts[space]
        return 0 <= number < self._sizes.get(space, 1)
