"""The search, the plan and the statistics, on losses that are computed instead of trained."""

import math

import numpy
import pytest
import scipy.stats
import torch
from transformers import AutoModelForCausalLM

from benchmarks.tiny import tiny_config
from mhc_transformers.study import analysis, tables
from mhc_transformers.study.arms import parse_arms
from mhc_transformers.study.memory import AllocationCounter
from mhc_transformers.study.page import render_page
from mhc_transformers.study.plan import Model, Plan
from mhc_transformers.study.progress import measure_progress
from mhc_transformers.study.search import replay_equal_searches
from mhc_transformers.study.widening import count_parameters, widen_config
from mhc_transformers.study.workers import create_environments


def create_bowl(optimum, divergence=math.inf):
    return lambda point: math.inf if point[0] >= divergence else math.dist(point, optimum)


@pytest.mark.parametrize("seed", range(20))
def test_every_arm_finds_its_optimum_inside_its_grid_with_as_many_trials(seed):
    optima = [tuple(point) for point in numpy.random.default_rng(seed).integers(-4, 5, (3, 2)).tolist()]
    searches = replay_equal_searches([create_bowl(optimum) for optimum in optima], 2, 40)
    assert [search.best_point for search in searches] == optima and not any(search.is_on_edge for search in searches)
    assert len({len(search.losses) for search in searches}) == 1


def test_the_search_leaves_diverging_rates_and_stops_at_its_limit():
    (search,) = replay_equal_searches([create_bowl((-9, 0), divergence=-7)], 2, 16)
    assert search.best_point == (-9, 0) and not search.is_on_edge
    for limit in (1, 2, 7):
        searches = replay_equal_searches(
            [create_bowl((30, 0)), create_bowl((0, 0), -99), create_bowl((0, 0))], 2, limit
        )
        assert [len(search.losses) for search in searches] == [limit] * 3 and searches[0].is_on_edge


def test_an_arm_leaves_a_local_minimum_through_the_best_point_of_another():
    def compute_loss(point):
        return min(2 + math.dist(point, (0, 0)), math.dist(point, (-9, 1)))

    assert replay_equal_searches([compute_loss], 2, 40)[0].best_point == (0, 0)
    searches = replay_equal_searches([compute_loss, create_bowl((-9, 0))], 2, 40)
    assert [search.best_point for search in searches] == [(-9, 1), (-9, 0)]


def simulate_run(spec, base_size):
    """mHC has 20% more parameters, takes twice the time, and gains 0.1. `hc_mult=2` diverges with seed 2."""
    is_plain = "plain" in spec.options
    if spec.options.get("hc_mult") == 2 and spec.seed_index == 2:
        return {"tuning_loss": None, "report_loss": None, "wall_seconds": 1}
    size = spec.parameter_count or round(base_size * (1 if is_plain else 1.2))
    seconds = spec.max_seconds or (10 if is_plain else 20)
    tokens = round(100 * seconds) if is_plain else 1000
    loss = 3 * (base_size / 1e4) ** -0.1 + abs(math.log(spec.learning_rate / 0.02)) + abs(spec.embedding_std - 0.1)
    loss += -0.1 * (not is_plain) - 0.3 * (tokens > 1000)
    loss += (0.01 * (spec.seed_index - 2) - 0.1) * bool(spec.parameter_count)
    return {
        **{"tuning_loss": loss, "report_loss": loss + 0.01 * spec.seed_index, "curve": [[0, 0, 5], [tokens, 9, loss]]},
        **{"tokens": tokens, "seconds": seconds, "wall_seconds": seconds, "tokens_per_second": tokens / seconds},
        **{"parameter_count": size, "flops_per_token": 6 * size, "device": "simulation"},
        "gradient_norms": {"spike_count": 1, "interval": 1, "maxima": [1, 9, 1]},
    }


def simulate_study(arms, seed_count=3, sizes=(10000,), results=None, name="size"):
    models = [Model(f"{name} {size}", "", str(size), 0.005, 0.1) for size in sizes]
    plan, results = Plan(models, parse_arms(arms), seed_count, 16), {} if results is None else results
    while tasks := [task for task in plan.list_tasks(results) if task.spec.key not in results]:
        assert measure_progress(plan, results, {})[1] >= len(tasks)
        results[tasks[-1].spec.key] = simulate_run(tasks[-1].spec, int(tasks[-1].model.config_hash))
    assert measure_progress(plan, results, {})[1:] == (0, 0)
    facts = {"data": name, "corpus_tokens": 1500, "max_tokens": 1000, "seeds": seed_count}
    return analysis.analyze_study(plan, results) | facts


def test_the_verdict_has_three_comparisons_and_a_control_is_not_distinguishable():
    arms = simulate_study(["plain", "mhc", "plain", "mhc:hc_mult=2"])["arms"]
    assert {arm["learning_rate"] for arm in arms.values()} == {0.02}
    assert arms["plain"]["losses"] == pytest.approx([3.01, 3.02, 3.03])
    differences = [arms["mhc"][f"difference{suffix}"] for suffix in analysis.COMPARISONS]
    assert differences == pytest.approx([-0.1, 0.2, 0])
    assert [arm.get("verdict") for arm in arms.values()] == [
        None,
        "Against plain, mhc is better at equal tokens, and worse at equal time, and not distinguishable at equal "
        "parameters.",
        "Against plain, plain (2) is not distinguishable at equal tokens, time and parameters.",
        "Against plain, mhc:hc_mult=2 is worse at equal tokens, time and parameters, counting runs that diverged.",
    ]


def test_more_arms_and_seeds_reuse_every_finished_run():
    results = {}
    first = simulate_study(["plain", "mhc"], 2, results=results)
    assert len(results) == first["run_count"] == 2 * 7 + 2 * 4
    second = simulate_study(["plain", "gated", "mhc"], 3, results=results)
    assert len(results) == second["run_count"] and second["arms"]["mhc"]["losses"][:2] == first["arms"]["mhc"]["losses"]


def test_the_interval_is_students_and_covers_95_percent():
    samples = numpy.random.default_rng(0).normal(size=(2000, 3)).tolist()
    assert analysis.compute_interval(samples[0]) == pytest.approx(
        scipy.stats.ttest_1samp(samples[0], 0).confidence_interval()
    )
    assert sum(low <= 0 <= high for low, high in map(analysis.compute_interval, samples)) == pytest.approx(1900, abs=30)
    assert simulate_study(["plain", "mhc"], 1)["arms"]["mhc"]["outcome"] == "not distinguishable"


def test_several_sizes_give_the_compute_that_matches_an_arm():
    study = simulate_study(["plain", "mhc"], sizes=(40000, 10000))
    small, large = (config["arms"] for config in study["configs"].values())
    assert study["arms"] is large and large["plain"]["parameter_count"] == 40000
    assert small["mhc"]["compute_multiplier"] == pytest.approx((3 / 2.9) ** 10, rel=0.01)
    assert simulate_study(["plain", "mhc"])["arms"]["mhc"]["compute_multiplier"] is None


def test_the_reports_keep_names_as_text_and_give_their_caveats():
    name = "<script>$\\x$|[a](b)"
    study = simulate_study(["plain", "mhc", "mhc:hc_mult=2"], 2, (10000, 20000), name=name)
    page, markdown = render_page(study), tables.format_markdown(study)
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("data:image/png") == 9
    assert r"\<script\>\$\\x\$\|\[a](b)" in markdown and "| mhc:hc_mult=2 | – | a run diverged |" in markdown
    assert all(text in page and text in markdown for text in ("Fewer than three seeds", "1.3 passes"))
    study["devices"].append("another")
    study["arms"]["mhc"] |= {"is_on_edge": True, "parameter_count": 9}
    assert [caveat.split()[1] for caveat in tables.list_caveats(study)] == [
        "search",
        "equal",
        "than",
        "runs",
        "longest",
    ]


def test_an_arms_settings_take_their_types():
    arms = parse_arms(
        ["plain:muon=true", "adaptive:hc_stream_counts=1,2, hc_stream_penalty=1e-3", "mhc:hc_single_pass=True"]
    )
    assert [arm.options for arm in arms] == [
        {"plain": True, "muon": True},
        {"hc_kind": "adaptive", "hc_stream_counts": [1, 2], "hc_stream_penalty": 0.001},
        {"hc_kind": "mhc", "hc_single_pass": True},
    ]


@pytest.mark.parametrize(
    "arms, cause",
    [
        (["plain"], "two or more"),
        ("plain mhc", "must be a list"),
        (["plain", "absent"], "arm 'absent'.*no kind of that name"),
        (["plain:hc_mult=2", "mhc"], "plain has no setting 'hc_mult'"),
        (["plain", "mhc:hc_mult=two"], "must be an integer, not 'two'"),
        (["plain", "mhc:hc_single_pass"], "must be true or false"),
        (["plain", "mhc:hc_mult=1"], "hc_mult must be"),
        (["plain", "mhc:hc_mult=2,hc_mult=3"], "given twice"),
    ],
)
def test_an_invalid_arm_is_named(arms, cause):
    with pytest.raises(ValueError, match=cause):
        parse_arms(arms)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mixtral", "gemma2", "mamba2", "deepseek_v3"])
def test_a_widened_model_has_the_parameters_and_runs(family):
    config = tiny_config(family, vocab_size=99, num_hidden_layers=2)
    expected = 2 * count_parameters(config)
    model = AutoModelForCausalLM.from_config(widen_config(config, expected))
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all() and model.config.num_hidden_layers == 2
    if family != "mamba2":  # its heads fix its width, and it has no MLP
        assert model.num_parameters() == pytest.approx(
            expected, rel=0.05 if family in ("mixtral", "deepseek_v3") else 0.01
        )
    assert model.config.hidden_size > config.hidden_size or family in ("mamba2", "deepseek_v3")


def test_memory_counts_live_storages_once():
    with AllocationCounter() as counter:
        kept = torch.ones(1000)
        for _ in range(3):
            (kept.view(10, 100) * 2).add_(1)
    assert (counter.byte_count, counter.peak_byte_count) == (4000, 8000)


def test_each_worker_gets_its_own_gpu():
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in create_environments(None, ["2", "5"])] == ["2", "5"]
    assert create_environments(1, ["2", "5"])[0]["CUDA_VISIBLE_DEVICES"] == "2"
    assert create_environments(None, ["0"]) == create_environments(None, []) == [{}]
    with pytest.raises(ValueError, match="from 1 to 2, the number of GPUs"):
        create_environments(3, ["2", "5"])
