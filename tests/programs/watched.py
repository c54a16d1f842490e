"""Run an example as it is, and record what its model trains on: `watched.py EXAMPLE ARGUMENTS`.

Each rank appends its batches' samples to a file in $WATCH, and stops before step $STOP_AT.
A sample is identified by the first two ids of its source.
"""

import json
import os
import sys
from functools import wraps
from itertools import count
from pathlib import Path

import torch.distributed as dist
from transformers import T5ForConditionalGeneration

steps, forward = count(), T5ForConditionalGeneration.forward


class Stopped(BaseException):
    pass


@wraps(forward)
def record_forward(self, *arguments, **keywords):
    if self.training:
        if next(steps) == int(os.environ.get("STOP_AT", -1)):
            if dist.is_initialized():
                dist.barrier()
            raise Stopped
        rank = dist.get_rank() if dist.is_initialized() else 0
        segments = keywords["input_ids"][0].split(keywords["cu_seq_lens_q"].diff().tolist())
        first_ids = [segment[:2].tolist() for segment in segments if segment.any()]
        samples = [(a - 3) * 100 + b - 3 for a, b in first_ids]
        with Path(os.environ["WATCH"], f"{rank}.jsonl").open("a") as log:
            print(json.dumps(samples), file=log)
    return forward(self, *arguments, **keywords)


if __name__ == "__main__":
    T5ForConditionalGeneration.forward = record_forward
    example = sys.argv[1]
    sys.path.insert(0, str(Path(example).parent))
    import tiny_model

    tiny_model.tiny_t5.__defaults__ = (128,)  # a small vocabulary, for speed
    source = Path(example).read_text()
    source = source.replace("sys.argv[1:]", "sys.argv[2:]")  # Lightning starts ranks with argv
    source = source.replace("devices=2", f"devices={os.environ['RANKS']}, accelerator='cpu'")
    # It lives until the exit, as a script's globals do. Freeing a DDP model just after its last
    # step can deadlock in gloo, whose threads need the GIL that the destructor holds.
    namespace = {"__name__": "__main__"}
    try:
        exec(compile(source, example, "exec"), namespace)
    except Stopped:
        os._exit(0)
