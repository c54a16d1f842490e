"""Loop until Ctrl-C, and print how many threads and processes remain."""

import multiprocessing
import signal
import sys
import threading

from shardstream import Loader, ShardDataset

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    dataset = ShardDataset(sys.argv[1], batch_size=1, window_bytes=20_000)
    loader = Loader(dataset, num_workers=int(sys.argv[2]))
    try:
        for step, _ in enumerate(loader):
            if step == 3:
                print(*(child.pid for child in multiprocessing.active_children()), flush=True)
                threading.Event().wait(100)
    except KeyboardInterrupt:
        other_threads = [
            thread for thread in threading.enumerate() if thread is not threading.main_thread()
        ]
        for thread in other_threads:
            thread.join(5)
        alive = sum(thread.is_alive() for thread in other_threads)
        print(f"{alive} threads, {len(multiprocessing.active_children())} processes")
