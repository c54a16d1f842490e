"""Train a translation model on any number of GPUs or CPUs, and score it with sacreBLEU.

    shardstream write train/ --src train.de --tgt train.en --tokenizer google-t5/t5-small
    shardstream write valid/ --src valid.de --tgt valid.en --tokenizer google-t5/t5-small
    torchrun --nproc-per-node 2 examples/translate.py train/ valid/ valid.en --out run/

Stop it at any time and run it again, on any number of ranks: it resumes from its checkpoint.
It needs transformers and sacrebleu. The model is T5, and the special ids are its tokenizer's.
"""

import argparse
import os
from pathlib import Path

import sacrebleu
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import T5Config, T5ForConditionalGeneration

from shardstream import Loader, Seq2Seq, ShardDataset, collect_outputs
from shardstream.integrations.transformers import prepare_model


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("train", help="the training dataset")
    parser.add_argument("valid", help="the validation dataset")
    parser.add_argument("references", type=Path, help="the validation targets, as raw text")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument(
        "--batches", type=int, default=8, help="micro-batches per optimizer step, summed over ranks"
    )
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    parser.add_argument("--vocabulary", type=int, default=32_128)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=6)
    return parser.parse_args()


def train_step(model, optimizer, update, step):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # dropout resumes too
    for batch in update.no_sync(model):
        loss = model(**batch).loss
        (loss * batch.loss_weight).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 1000, (1000 / (step + 1)) ** 0.5)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return loss.detach()


def save_checkpoint(path, model, optimizer, loader, step):
    if dist.get_rank() == 0:  # the loader's state is the same on every rank
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        temporary_path = path.with_suffix(".partial")
        torch.save(
            {"step": step, **{name: part.state_dict() for name, part in parts.items()}},
            temporary_path,
        )
        temporary_path.replace(path)


@torch.no_grad()
def translate(model, loader, max_length):
    """Return every sample's translation, in write order."""

    def translate_batch(batch):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        return loader.dataset.decode(model.generate(**inputs, max_new_tokens=max_length))

    model.eval()
    translations = collect_outputs(loader, translate_batch)
    model.train()
    return translations


def main():
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    limits = {"max_tokens": args.max_tokens, "max_length": args.max_length}
    layout = Seq2Seq(padding_free=True)  # `generate` takes padded batches, so only for training
    dataset = ShardDataset(args.train, layout=layout, **limits, global_batches=args.batches)
    train = Loader(dataset, device=device)
    valid = Loader(ShardDataset(args.valid, **limits, shuffle=False), device=device)
    references = args.references.read_bytes().decode("utf-8-sig").removesuffix("\n").split("\n")
    if len(references) != valid.dataset.num_samples:
        raise SystemExit(f"{args.valid} must have one sample for each line of {args.references}.")

    torch.manual_seed(0)
    sizes = {"d_model": args.width, "d_ff": 4 * args.width, "d_kv": args.width // 8}
    config = T5Config(
        vocab_size=args.vocabulary, num_layers=args.layers, decoder_start_token_id=0, **sizes
    )
    model = T5ForConditionalGeneration(config).to(device)
    prepare_model(model, train)
    prepare_model(model, valid)
    optimizer = torch.optim.AdamW(model.parameters())
    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint = args.out / "checkpoint.pt"
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train.load_state_dict(saved["loader"])
        step = saved["step"]

    for parameter in model.parameters():  # CUDA graphs can accumulate only into existing gradients
        parameter.grad = torch.zeros_like(parameter)
    ddp_model = DistributedDataParallel(model)
    if device.type == "cuda":
        ddp_model.compile(dynamic=False, mode="reduce-overhead")
    while train.epoch < args.epochs:  # each complete iteration advances the loader's epoch
        epoch = train.epoch
        for update in train.updates():
            loss = train_step(ddp_model, optimizer, update, step)
            step += 1
            if step % args.save_every == 0:
                save_checkpoint(checkpoint, model, optimizer, train, step)
                if dist.get_rank() == 0:
                    print(f"epoch {epoch}  step {step}  loss {loss.item():.3f}", flush=True)
        translations = translate(model, valid, args.max_length)
        if dist.get_rank() == 0:
            (args.out / "valid.txt").write_text("\n".join(translations) + "\n", encoding="utf-8")
            print(f"epoch {epoch}  {sacrebleu.corpus_bleu(translations, [references])}", flush=True)
        save_checkpoint(checkpoint, model, optimizer, train, step)
    del ddp_model  # gloo can deadlock if the wrapper outlives its group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
