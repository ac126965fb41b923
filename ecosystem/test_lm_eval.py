"""EleutherAI's lm-eval, with the server as its model and its tokenizer."""

import json
import os
import sys

from harness.checks import output_of

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}


def test_lm_eval_scores_and_generates_with_the_remote_tokenizer(smol, tmp_path):
    rows = [
        {"country": country, "capital": capital, "gold": gold}
        for gold, (country, capital) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choosing = {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values()), "doc_to_target": "gold"}
    writing = {"output_type": "generate_until", "doc_to_target": " {{capital}}"}
    writing["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 1}
    tasks = {"choosing": (choosing, "acc"), "writing": (writing, "exact_match")}
    for name, (task, metric) in tasks.items():
        scored = {"metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task | scored))

    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*"}
    output_of(
        *(sys.executable, "-m", "lm_eval", "--model", "local-completions", "--output_path", tmp_path / "out"),
        *("--model_args", f"model=any,base_url={smol.url}/v1/completions,tokenizer_backend=remote"),
        *("--tasks", ",".join(str(tmp_path / f"{name}.yaml") for name in tasks)),
        env=os.environ | offline | {"HF_HOME": str(tmp_path / "home"), "OPENAI_API_KEY": "unused"},
        cwd=tmp_path,
    )
    [report] = (tmp_path / "out").rglob("results*.json")
    results = json.loads(report.read_text())["results"]
    said = [smol.complete(f"The capital of {country} is", max_tokens=1).choices[0].text for country in CAPITALS]
    right = sum(text == f" {capital}" for text, capital in zip(said, CAPITALS.values(), strict=True))
    assert results["choosing"]["acc,none"] == 1
    assert results["writing"]["exact_match,none"] == right / len(CAPITALS) > 0


def test_the_tokenizer_info_is_that_of_the_checkpoint(smol):
    info = smol.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<|im_start|>", "<|im_end|>")
    assert "add_generation_prompt" in info["chat_template"]
