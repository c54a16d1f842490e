"""The overhead of each filter, relative to a plain write of real text."""

import numpy as np
import pyarrow as pa

from tools.bench.harness import Bench, make_job, report
from tools.bench.real import get_data_directory
from tools.bench.text import TOKENIZERS_VERSIONS, download_tokenizer


def is_short(sample: dict[str, str]) -> bool:
    return len(sample["src"]) < 1000


def benchmark_cleaning(bench: Bench) -> None:
    data_directory = get_data_directory()
    if not data_directory:
        return
    get_path = bench.directory.joinpath
    for side in ("src", "tgt"):
        text = pa.input_stream(data_directory / f"real-text/multi.{side}.zst").read()
        get_path(side).write_bytes(text)
    pairs = text.count(b"\n")
    np.savetxt(get_path("scores"), np.random.default_rng(0).random(pairs), "%.4f")
    get_path("test").write_bytes(b"\n".join(text.split(b"\n")[::100]))
    score_flag = f"--field=score={get_path('scores')}"
    # Each filter drops few samples, so that it does not reduce the tokenization time.
    flags_by_case = {
        "plain": [],
        "`--skip-bad`": ["--skip-bad"],
        "`--exclude`": [f"--exclude={get_path('test')}"],
        "`--drop-copies`": ["--drop-copies"],
        "`--dedup`": ["--dedup"],
        "`--dedup-on src`": ["--dedup-on=src"],
        "`--where`, with its third file": [score_flag, "--where=score > 0.001"],
        "`--keep`, with a trivial function": [f"--keep={__name__}:is_short"],
        "`--keep-line-numbers`": ["--keep-line-numbers"],
        "`--shuffle`": ["--shuffle"],
    }
    base_arguments = [
        "write",
        get_path("out"),
        f"--src={get_path('src')}",
        f"--tgt={get_path('tgt')}",
    ]
    base_arguments.append(f"--tokenizer={download_tokenizer('WordPiece')}")
    # A filter's relative overhead is largest with the faster version of tokenizers.
    shared_options = {"pairs": pairs, "out": get_path("out"), "tokenizers": TOKENIZERS_VERSIONS[1]}
    results = bench.measure_medians(
        {
            name: make_job("command", "call", arguments=base_arguments + flags, **shared_options)
            for name, flags in flags_by_case.items()
        }
    )
    baseline_rate = results.pop("plain")["rate"]
    report("a plain write of real text", f"{baseline_rate / 1e3:,.0f}k pairs/s")
    for name, figures in results.items():
        overhead = baseline_rate / figures["rate"] - 1
        report(name, f"{overhead:+.0%} time, {figures['memory'] / 1e6:.0f} MB")
