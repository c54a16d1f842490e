import json

import lightning
import pytest
import torch
from transformers import Seq2SeqTrainingArguments

from examples.tiny_model import tiny_t5
from shardstream import Loader, OptionError, Stream
from shardstream.integrations.transformers import ShardSeq2SeqTrainer
from tests.processes import run_torchrun


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    for name, numbers in (("a", range(3000)), ("b", ()), ("c", range(3000, 3010))):
        lines = (json.dumps({"src": [n] * (n % 5 + 1), "tgt": [4]}) + "\n" for n in numbers)
        (directory / f"{name}.jsonl").write_text("".join(lines))
    run_torchrun("tests/programs/stream_ranks.py", directory)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_take_equal_steps_and_each_sample_once(results):
    expected = {
        "files 0": range(0, 3010, 7),
        "files 2": range(0, 3010, 7),
        "one side": range(0, 3010, 2),
        "tuples": [0, 1, 2, 1000],
        "tensors": [1000, 1001],
    }
    for a, b in ((900, 850), (900, 100), (0, 300), (0, 0), (1, 2)):
        expected[f"lists {(a, b)}"] = [*range(a), *range(1000, 1000 + b)]
    for name, samples in expected.items():
        by_rank = [rank_results[name] for rank_results in results]
        first, second = by_rank
        assert len(first) == len(second), name
        real_rows = [n for step in first + second if not step["filler"] for n in step["rows"]]
        assert sorted(real_rows) == list(samples), name
        for steps in by_rank:
            flags = [step["filler"] for step in steps]
            assert flags == sorted(flags), name
            for step in steps:
                assert len(step["rows"]) == 1 if step["filler"] else step["rows"]
                assert step.get("tokens") in (None, len(step["rows"]) * (not step["filler"]))
    assert not any(step["filler"] for step in results[1]["lists (900, 850)"])
    sizes = [len(step["rows"]) for step in results[1]["lists (900, 100)"] if not step["filler"]]
    assert (max(sizes), set(sizes[32:])) == (2, {1})  # split, down to single rows, before fillers
    assert all(rank_results["resumed"] == rank_results["files 2"][9:] for rank_results in results)
    assert "another rank has left" in results[0]["left alone"]
    assert [rank_results["failed"] for rank_results in results] == ["ShardstreamError", "KeyError"]


def test_a_list_that_is_already_split_by_rank_raises(results):
    for rank_results in results:
        assert rank_results["shared list"] == 20
        assert 'pass split="workers"' in rank_results["split list"]


class BatchRecorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.batches = []

    def training_step(self, batch):
        self.batches.append(list(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [None, 7])
@pytest.mark.parametrize("saved_step", [3, 10, 13])
def test_lightning_resumes_a_stream_despite_prefetching(tmp_path, steps, saved_step):
    def fit(checkpoint=None):
        checkpointer = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        quiet_options = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", callbacks=[checkpointer], **quiet_options
        )
        stream = Stream(range(40)).shuffle(9).batch(4)
        model = BatchRecorder()
        trainer.fit(model, Loader(stream.endless(steps) if steps else stream), ckpt_path=checkpoint)
        return model.batches

    expected = fit()
    assert (len(expected), len(set(map(str, expected)))) == (3 * (steps or 10),) * 2
    assert fit(tmp_path / f"step={saved_step}.ckpt") == expected[saved_step:]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_a_finite_stream_from_the_end_of_an_epoch(tmp_path):
    def fit(epochs, checkpoint=None):
        quiet_options = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet_options
        )
        loader = Loader(Stream(range(40)).shuffle(9).batch(4))
        model = BatchRecorder()
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.batches, trainer.checkpoint_callback.best_model_path

    first, checkpoint = fit(2)
    assert first + fit(4, checkpoint)[0] == fit(4)[0]


def test_trainer_takes_an_endless_stream_and_resumes_it(pairs, tmp_path):
    def train(stream, checkpoint=None):
        torch.manual_seed(0)
        arguments = Seq2SeqTrainingArguments(tmp_path, max_steps=8, save_steps=3, use_cpu=True)
        trainer = ShardSeq2SeqTrainer(model=tiny_t5(1000), args=arguments, train_dataset=stream)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model.state_dict()

    stream = Stream(pairs).bucket(300)
    torch.testing.assert_close(
        train(stream.endless(4)), train(stream.endless(4), str(tmp_path / "checkpoint-6"))
    )
    with pytest.raises(OptionError, match=r"endless\(steps\)"):
        train(stream)
