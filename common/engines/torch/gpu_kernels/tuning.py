"""Launches a kernel with the tile that is fastest on this device, found once and remembered.

`triton.autotune` cannot size a buffer by the tile, keeps tiles that spill registers, and fails on
a damaged cache file.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from ...caches import recall, remember, source_digest

Arguments = dict[str, Any]


class Tile(NamedTuple):
    """The block of a product that one program computes, and the depth that it takes at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int = 1  # where programs split the depth among them
    registers: int | None = None  # a thread's limit, in place of the assembler's own guess


# Gives a tile's grid, and those of the kernel's arguments that depend on the tile.
Plan = Callable[[Tile], tuple[tuple[int, ...], Arguments]]

_chosen: dict[tuple[Any, ...], Tile] = {}


def launch_tuned(kernel: Any, tiles: Sequence[Tile], plan: Plan, **arguments: Any) -> Arguments:
    """Returns the arguments that `plan` made. The kernel must not write what it reads."""

    def launch(tile: Tile, compile_only: bool = False) -> tuple[Any, Arguments]:
        grid, planned = plan(tile)
        shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
        compiled = kernel.run(
            grid=grid, warmup=compile_only, **arguments, **planned, **shape, **options
        )
        return compiled, planned

    problem = (kernel.__name__, *map(_signature, arguments.values()))
    if problem not in _chosen:
        _chosen[problem] = choose(problem, list(dict.fromkeys(tiles)), launch)
    return launch(_chosen[problem])[1]


def choose(problem: tuple[Any, ...], tiles: list[Tile], launch: Callable[..., Any]) -> Tile:
    source = source_digest(Path(__file__).parent)
    key = [torch.cuda.get_device_name(), triton.__version__, source, problem]
    seconds = recall("tiles", key)
    if seconds is None:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            for tile in tiles:
                launch(tile, compile_only=True)
        seconds = [_time(partial(launch, tile)) for tile in tiles]
        remember("tiles", key, seconds)
    return tiles[seconds.index(min(seconds))]


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":  # Triton's interpreter
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def _time(launch: Callable[[], Any]) -> float:
    try:
        compiled, _ = launch()
    except OutOfResources:  # GPUs differ in their shared memory
        return inf
    if compiled.n_spills:
        return inf
    return do_bench(launch, warmup=1, rep=5, return_mode="median") / 1000


def _signature(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return str(argument.dtype), *argument.shape
    return argument
