import pytest
from helpers import python

REQUIRED = """llama mistral mixtral qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_next gemma gemma2 gemma3_text phi3 smollm3
cohere phi gpt_neox mamba nemotron_h gpt2 falcon opt olmo2 granite gpt_oss deepseek_v3"""


@pytest.mark.slow
def test_every_family_is_exact_or_refused():
    table = python("-m", "benchmarks.families", TQDM_DISABLE="1").stdout  # fails if any is wrong
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()[2:]]
    results = {name: result for result, _, names in rows for name in names.split(", ")}
    exact = {name for name, result in results.items() if result == "exact"}
    assert exact >= set(REQUIRED.split()) and len(exact) >= 100
    assert all(results[name].startswith("refused") for name in ("bert", "minimax", "deepseek_v4", "gemma3n_text"))
