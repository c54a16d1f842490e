"""`shardstream report`, compared with the batches that a `ShardDataset` yields."""

import html
import json
import os
import re
import sys
from collections import Counter

import numpy as np
import pytest

from shardstream import Causal, Filters, Mix, Preference, Seq2Seq, ShardDataset
from tests.processes import run_cli, run_process
from tests.support import make_pairs, simulate_workers, write_samples

TEXTS = [
    "</script><script>document.title = 'injected'</script>",
    "<img src=x onerror=\"document.title = 'injected'\"> &amp; {{ 7 * 7 }} </td></table><!--",
    "مرحبا بالعالم",
    "שלום עולם",
    "龘靐 は漢字です 🦜",
]
# The browser loads the report in a frame, and prints what it has rendered there.
PROBE_PAGE = """<!doctype html><iframe src="report.html" width="1200"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document;
  const select = (selector) => [...page.querySelectorAll(selector)];
  const getStyle = (selector) => frames[0].getComputedStyle(page.querySelector(selector));
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    activeCount: select("script, img, link, iframe, [src], [onerror]").length,
    cells: select("td.text").map(
      (cell) => [cell.textContent, frames[0].getComputedStyle(cell).direction]),
    backgrounds: [".token.learned", ".token:not(.learned)"].map((s) => getStyle(s).backgroundColor),
    colors: [".token.special", ".token:not(.special)"].map((s) => getStyle(s).color),
    areas: select("svg").map((svg) => svg.getBoundingClientRect()).map((r) => r.width * r.height),
    barCount: select("#lengths svg .bar rect").length,
  });
};
</script>"""


def render_page(directory, *arguments):
    run_cli("report", *arguments, "--output", directory / "report.html", cwd=directory)
    return (directory / "report.html").read_text()


def rasterize_path(path, shape):
    """Return the number of the rectangle that covers each cell, counted from 1, or else 0."""
    cells = np.zeros(shape, int)
    for number, match in enumerate(re.findall(r"M(\d+) (\d+)h(\d+)", path), 1):
        x, y, length = map(int, match)
        cells[y, x : x + length] = number
    return cells


def parse_batches(page):
    """Return, by step and rank, each side's cells of samples and of learned tokens."""
    batches = {}
    for section in page.split('<div class="batch" ')[1:]:
        key = tuple(map(int, re.match(r'data-step="(\d+)" data-rank="(\d+)"', section).groups()))
        pattern = r'viewBox="0 0 (\d+) (\d+)".*?"context" d="(.*?)".*?"loss" d="(.*?)"'
        batches[key] = []
        for width, height, samples_path, learned_path in re.findall(pattern, section):
            shape = (int(height), int(width))
            learned = rasterize_path(learned_path, shape) > 0
            batches[key].append((rasterize_path(samples_path, shape), learned))
    return batches


def parse_table(page, section_id):
    section = page.split(f'<section id="{section_id}">')[1].split("</table>")[0]
    rows = [re.findall(r"<td.*?>(.*?)</td>", row) for row in section.split("<tr>")[2:]]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ([], Seq2Seq()),
        (["--padding-free"], Seq2Seq(padding_free=True)),
        (["--layout=causal"], Causal()),
        (["--layout=packed"], Causal(pack=True)),
        (["--layout=causal", "--padding-free"], Causal(padding_free=True)),
    ],
)
def test_pictures_match_the_tensors_of_each_rank(corpus, tmp_path, flags, layout):
    options = {"max_tokens": 300, "max_length": 100, "seed": 3, "window_bytes": 9000}
    flags = [*flags, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    pictures = parse_batches(render_page(tmp_path, corpus, *flags, "--world-size=3", "--workers=2"))
    assert len(pictures) == 15
    for rank in range(3):
        dataset = ShardDataset(corpus, layout=layout, rank=rank, world_size=3, **options)
        for step, batch in zip(range(5), simulate_workers(dataset, 2), strict=False):
            sides = pictures[step, rank]
            # Real ids are positive.
            assert np.array_equal(sides[0][0] > 0, batch["input_ids"] > 0)
            assert sides[0][0].max() == len(batch.indices)
            assert np.array_equal(sides[-1][1], batch["labels"] != -100)


@pytest.mark.parametrize("padding_free", [False, True])
def test_preferences_are_recognized_and_show_their_completions(tmp_path, padding_free):
    samples = [
        {"prompt": pair["src"], "chosen": pair["tgt"], "rejected": pair["tgt"][::2]}
        for pair in make_pairs(30)
    ]
    path = write_samples(tmp_path / "data", samples)
    flags = ["--max-tokens=500", *["--padding-free"] * padding_free]
    sides = parse_batches(render_page(tmp_path, path, *flags))[0, 0]
    batch = next(
        iter(ShardDataset(path, layout=Preference(padding_free=padding_free), max_tokens=500))
    )
    assert np.array_equal(np.vstack([learned for _, learned in sides]), batch["completion_mask"])


def test_lists_of_negatives_are_recognized(tmp_path):
    samples = [
        {"query": [5, index], "positive": [6, index], "negative": [[7, index], [8, 9, index]]}
        for index in range(10, 50)
    ]
    page = render_page(tmp_path, write_samples(tmp_path / "data", samples))
    batch = next(iter(ShardDataset(tmp_path / "data", layout="bi_encoder", batch_size=16)))
    assert "layout=BiEncoder()" in page
    assert parse_batches(page)[0, 0][0][0].shape == (len(batch.indices), 2)


def test_concatenated_rows_show_every_piece(tmp_path, pairs):
    path = write_samples(tmp_path / "data", [{"input_ids": pair["src"]} for pair in pairs])
    flags = ["--layout=concatenated", "--max-length=32", "--batch-size=4"]
    [(samples, learned)] = parse_batches(render_page(tmp_path, path, *flags))[0, 0]
    batch = next(iter(ShardDataset(path, layout="concatenated", max_length=32, batch_size=4)))
    assert samples.max() == (batch["position_ids"] == 0).sum()
    assert np.array_equal(learned, batch["labels"] != -100)


def test_dropped_samples_are_counted_by_stage(tmp_path, pairs):
    path = write_samples(tmp_path / "data", pairs, filters=Filters(max_length=35))
    lengths = [max(map(len, pair.values())) for pair in pairs]
    kept_lengths = sorted(length for length in lengths if length <= 30)
    page = render_page(tmp_path, path, "--max-length=30", "--too-long=drop")
    assert [(row[0], int(row[2])) for row in parse_table(page, "dropped")] == [
        ("Writing", sum(length > 35 for length in lengths)),
        ("Batching", sum(30 < length <= 35 for length in lengths)),
    ]
    median = kept_lengths[(len(kept_lengths) - 1) // 2]
    assert f"{len(kept_lengths)} samples: median {median}," in page


@pytest.mark.parametrize("shuffle", [True, False])
def test_mix_table_has_the_counts_of_an_epoch(corpus, tmp_path, shuffle):
    small = write_samples(tmp_path / "small", make_pairs(7, seed=1))
    sources = {"<b>large": str(corpus), "small": str(small)}
    weights = {"<b>large": 3, "small": 1}
    (tmp_path / f"mixed_{shuffle}.py").write_text(
        "from shardstream import Mix, ShardDataset\n"
        f"mix = Mix({sources}, weights={weights})\n"
        f"dataset = ShardDataset(mix, max_tokens=200, shuffle={shuffle})"
    )
    page = render_page(tmp_path, f"mixed_{shuffle}:dataset")
    dataset = ShardDataset(Mix(sources, weights=weights), max_tokens=200, shuffle=shuffle)
    counts = Counter(source for batch in dataset for source in batch.sources.tolist())
    assert [row[:3] for row in parse_table(page, "mix")] == [
        ["<b>large", "503", str(counts[0])],
        ["small", "7", str(counts[1])],
    ]
    assert "<b>" not in page


def test_one_sample_is_reported_without_torch_and_no_file_is_replaced(tmp_path):
    path = write_samples(tmp_path / "data", [{"input_ids": list(range(1, 3001))}])
    output = tmp_path / "report.html"
    command = ["report", path, "-o", output, "--world-size=2"]
    result = run_process(sys.executable, "-X", "importtime", "-m", "shardstream", *command)
    assert "torch" not in result.stderr.split()
    page = output.read_text()
    assert "952 more tokens" in page
    assert "a filler" in page
    assert "--overwrite" in run_cli(*command, check=False).stderr
    assert output.read_text() == page


def test_browser_shows_text_as_text(tmp_path):
    browser = os.environ.get("SHARDSTREAM_TEST_CHROMIUM")
    if not browser:
        pytest.skip("SHARDSTREAM_TEST_CHROMIUM does not name the browser's program")
    samples = [{"src": text, "tgt": text} for text in [*TEXTS, "a\u202eb\x00\nc"]]
    # GPT-2 splits most of these characters across tokens.
    path = write_samples(tmp_path / "<img src=x>", samples, tokenizer="openai-community/gpt2")
    render_page(tmp_path, path.name)
    (tmp_path / "probe.html").write_text(PROBE_PAGE)
    result = run_process(
        browser,
        "--headless",
        "--no-sandbox",  # the sandbox is not available to root
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "probe.html").as_uri(),
    )
    rendered = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", result.stdout, re.S)[1]))

    assert rendered["title"] == "<img src=x> · shardstream report"
    assert rendered["activeCount"] == 0
    directions = {text.removesuffix("<|endoftext|>"): value for text, value in rendered["cells"]}
    expected = dict(zip(TEXTS, ["ltr", "ltr", "rtl", "rtl", "ltr"], strict=True))
    assert directions == expected | {"a\\u202eb\\x00↵\nc": "ltr"}
    assert len(set(rendered["backgrounds"])) == len(set(rendered["colors"])) == 2
    # There are three histograms, and two sides of one batch.
    assert len(rendered["areas"]) == 5
    assert min(rendered["areas"]) > 1000
    assert rendered["barCount"] > 0
