"""Runs one trial in this process: `python -m benchmarks.training.trial TRIAL_JSON DIRECTORY`."""

import gc
import json
import re
import resource
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.training.workloads import Trial

RUNNERS = {
    "Clickmill": "clickmill_runner:ClickmillRunner",
    "FuxiCTR": "peers.fuxi:FuxiRunner",
    "torch-rechub": "peers.rechub:RechubRunner",
    "TorchRec": "peers.fused:TorchRecRunner",
    "plain PyTorch": "peers.plain:PlainTorchRunner",
}


def _read_and_reset_peak_rss() -> int:
    """Return this process's peak RSS in bytes since the previous call."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * peak


def compute_test_auc(trial: Trial, scores: np.ndarray) -> float:
    return roc_auc_score(np.load(trial.get_file_path("test", "ids.npz"))["label"], scores)


def run_trial(trial: Trial, directory: str) -> dict:
    runner = resolve_name(f"benchmarks.training.{RUNNERS[trial.system]}")(trial, directory)
    training = {"precision": trial.precision} | runner.train()
    largest_worker = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    training["memory"] = _read_and_reset_peak_rss() if trial.workers == 1 else trial.workers * largest_worker
    runner.prepare_to_score()
    gc.collect()
    _read_and_reset_peak_rss()
    started = time.perf_counter()
    scores = runner.score()
    scoring = {"rate": len(scores) / (time.perf_counter() - started), "memory": _read_and_reset_peak_rss()}
    scoring["precision"] = "fp32" if trial.system == "Clickmill" else trial.precision
    return {"training": training, "scoring": scoring, "auc": compute_test_auc(trial, scores)}


if __name__ == "__main__":
    Path(sys.argv[2], "result.json").write_text(json.dumps(run_trial(Trial(**json.loads(sys.argv[1])), sys.argv[2])))
