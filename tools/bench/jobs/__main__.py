"""Run jobs: `python -m tools.bench.jobs LIBRARY`, with `[JOB, ARGUMENTS]` on each input line."""

import json
import sys
from importlib import import_module

from tools.bench.jobs import FIGURES_PREFIX

if __name__ == "__main__":
    [library] = sys.argv[1:]
    module = import_module(f"tools.bench.jobs.{library}_jobs")
    for line in sys.stdin:
        job_name, arguments = json.loads(line)
        figures = getattr(module, job_name)(**arguments)
        print(f"\n{FIGURES_PREFIX}{json.dumps(figures)}", flush=True)
