"""examples/translate.py."""

import os
import random
import signal
import subprocess

import sacrebleu
import torch

from tests.processes import ROOT, TEST_ENVIRONMENT, get_preloaded_python, run_torchrun
from tests.servers import find_free_ports
from tests.support import write_samples


def prepare_arguments(directory):
    rng, words = random.Random(0), {"ein": "a", "Haus": "house", "Baum": "tree"}
    sources = [rng.choices(list(words), k=rng.randint(1, 9)) for _ in range(300)]
    pairs = [{"src": " ".join(s), "tgt": " ".join(map(words.get, s))} for s in sources]
    tokenizer = next((ROOT / "tests/golden/v1/text").glob("tokenizer-*"))
    write_samples(directory / "train", pairs, tokenizer=tokenizer)
    write_samples(directory / "valid", pairs[:31], tokenizer=tokenizer)
    (directory / "valid.en").write_text("".join(pair["tgt"] + "\n" for pair in pairs[:31]))
    flags = "--epochs 2 --max-tokens 64 --max-length 12 --save-every 3 --vocabulary 10 --width 16"
    return [
        directory / "train",
        directory / "valid",
        directory / "valid.en",
        *flags.split(),
        *["--layers", "1", "--batches", "2"],
    ]


def kill_after(line_start, arguments):
    [port] = find_free_ports(1)
    env = {**os.environ, **TEST_ENVIRONMENT, "WORLD_SIZE": "2"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    script = ROOT / "examples/translate.py"
    command = [get_preloaded_python(script.read_text()), script, *arguments]
    ranks = [
        subprocess.Popen(command, env={**env, "RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        assert any(line.startswith(line_start) for line in ranks[0].stdout)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.communicate(timeout=60)
    assert ranks[0].returncode == -signal.SIGKILL


def test_a_killed_and_resumed_run_ends_with_the_weights_of_an_uninterrupted_run(tmp_path):
    arguments = prepare_arguments(tmp_path)
    full_output = run_torchrun(
        "examples/translate.py", *arguments, "--out", tmp_path / "uninterrupted"
    ).stdout
    kill_after("epoch 0  step 6 ", [*arguments, "--out", tmp_path / "killed"])
    assert torch.load(tmp_path / "killed/checkpoint.pt")["loader"]["progress"]
    resumed = run_torchrun("examples/translate.py", *arguments, "--out", tmp_path / "killed").stdout
    assert "step 6 " not in resumed
    first, second = (
        torch.load(tmp_path / run / "checkpoint.pt") for run in ("uninterrupted", "killed")
    )
    torch.testing.assert_close(second["model"], first["model"], rtol=0, atol=0)
    translations = (tmp_path / "uninterrupted/valid.txt").read_text().split("\n")[:-1]
    references = (tmp_path / "valid.en").read_text().splitlines()
    assert len(translations) == 31
    assert f"epoch 1  {sacrebleu.corpus_bleu(translations, [references])}" in full_output
