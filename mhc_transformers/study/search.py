"""A search on a logarithmic grid, which extends until its best point is no longer on an edge.

The search has no state: its next points follow from the losses so far, so any worker can repeat it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

Point = tuple[int, ...]  # grid steps from the centre. The first axis is the learning rate.
GetLoss = Callable[[Point], float | None]  # None if the run has not finished, and infinity if it diverged
DIVERGENCE_STEPS = 3  # by which the learning rate falls while every run diverges


class Search(NamedTuple):
    losses: dict[Point, float]
    pending: list[Point]

    @property
    def best_point(self) -> Point:
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def is_on_edge(self) -> bool:
        return any(find_untried_neighbours(self.best_point, axis, self.losses) for axis in range(len(self.best_point)))


def find_untried_neighbours(point: Point, axis: int, losses: dict[Point, float]) -> list[Point]:
    neighbours = ((*point[:axis], point[axis] + step, *point[axis + 1 :]) for step in (-1, 1))
    return [neighbour for neighbour in neighbours if neighbour not in losses]


def choose_next_points(losses: dict[Point, float], min_trials: int) -> list[Point]:
    """Return the best point's untried neighbours on one axis, or else the nearest point up to `min_trials`."""
    best = Search(losses, []).best_point
    if losses[best] == math.inf:
        return [(min(point[0] for point in losses) - DIVERGENCE_STEPS, *best[1:])]
    for axis in range(len(best)):
        if neighbours := find_untried_neighbours(best, axis, losses):
            return neighbours
    if len(losses) >= min_trials:
        return []
    nearby = product(*(range(index - min_trials, index + min_trials + 1) for index in best))
    return [min((point for point in nearby if point not in losses), key=lambda point: math.dist(point, best))]


def continue_search(
    get_loss: GetLoss, losses: dict[Point, float], points: list[Point], min_trials: int, max_trials: int
) -> Search:
    """Try `points`, then the best point's neighbours, until none is better or a run has not finished."""
    while points := points[: max_trials - len(losses)]:
        found = {point: get_loss(point) for point in points}
        losses = losses | {point: loss for point, loss in found.items() if loss is not None}
        if pending := [point for point in points if point not in losses]:
            return Search(losses, pending)
        points = choose_next_points(losses, min_trials)
    return Search(losses, [])


def replay_search(get_loss: GetLoss, axis_count: int, max_trials: int) -> Search:
    centre = (0,) * axis_count
    return continue_search(get_loss, {}, [centre, *find_untried_neighbours(centre, 0, {})], 0, max_trials)


def replay_equal_searches(loss_getters: Sequence[GetLoss], axis_count: int, max_trials: int) -> list[Search]:
    """Return a search for each arm. When none has a pending point, all have the same number of trials.

    Each arm also tries the others' best points, so that no arm loses because noise stopped it at a local minimum.
    """
    searches = [replay_search(get_loss, axis_count, max_trials) for get_loss in loss_getters]
    while not any(search.pending for search in searches):
        best_points = dict.fromkeys(search.best_point for search in searches)
        trial_count, previous = max(len(search.losses) for search in searches), searches
        searches = []
        for get_loss, (losses, _) in zip(loss_getters, previous, strict=True):
            points = [point for point in best_points if point not in losses] or choose_next_points(losses, trial_count)
            searches.append(continue_search(get_loss, losses, points, trial_count, max_trials))
        if searches == previous:
            break
    return searches
