"""Model quality on real clicks, and a check that no feature leaks a row's own label."""

import json
import shutil
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measurement import measure_clickmill, print_table_header, print_table_row
from schemas.loading import load_spec

_SMALL_NETWORK = {"model.size": 8, "model.hidden": [256, 128], "model.dropout": 0.2}
_MODELS = {
    "criteo": ["blend", "gbdt", "dcnv2", "deepfm", "lr"],
    "kuairand": ["blend", "deepfm", "dcin-attention", "lr"],
}


def _print_ranking(options: Namespace, spec: str, data: Path, entries: dict[str, dict], *overrides: str) -> None:
    """Run `compare` with the first entry as the baseline."""
    with TemporaryDirectory(dir=options.directory) as directory:
        (preset := Path(directory, "preset.yaml")).write_text(
            json.dumps({"entries": entries, "baseline": next(iter(entries))})
        )
        arguments = ["--data", data, "--store", directory, "--preset", preset, "--seeds", options.runs, "--json"]
        ranking = measure_clickmill("compare", spec, *arguments, *(f"--set={line}" for line in overrides)).json[
            "ranking"
        ]
    columns = (
        "Model",
        "AUC",
        "Difference from the baseline (95% CI)",
        "GAUC by page",
        "Logloss",
        "Predicted / observed",
    )
    print_table_header(f"{spec}: test rows, mean of {options.runs} seeds", *columns)
    for entry in ranking:
        auc, *other_metrics = (entry["test"][key] for key in ("auc", "auc_within_pages", "logloss", "calibration"))
        difference = (
            "{low:+.4f} to {high:+.4f}".format(**entry["difference"]["auc"]) if entry["difference"] else "baseline"
        )
        print_table_row(
            entry["name"],
            f"{auc:.4f}",
            difference,
            *("" if value is None else f"{value:.4f}" for value in other_metrics),
        )


def compare_on_real_clicks(options: Namespace) -> None:
    for name in filter(vars(options).get, _MODELS):
        entries = {
            model: {"model": model, "set": _SMALL_NETWORK if model in ("dcnv2", "deepfm") else {}}
            for model in _MODELS[name]
        }
        _print_ranking(options, name, vars(options)[name], entries)


def check_paper_claims(options: Namespace) -> None:
    with TemporaryDirectory(dir=options.directory) as directory:
        avito, zhihu = Path(directory, "avito"), Path(directory, "zhihu")
        measure_clickmill("sample", "avito", avito, "--rows", 150_000)
        _print_ranking(
            options, "avito", avito, {name: {"model": name} for name in ("dfin", "dcin-pooling", "dcin-attention")}
        )
        measure_clickmill("sample", "zhihu", zhihu, "--rows", 40_000)
        without_text = {"model": "tafm", "set": {"model.without": ["lstm", "bilstm", "cnn"]}}
        _print_ranking(options, "zhihu", zhihu, {"tafm, no text": without_text, "tafm": {"model": "tafm"}})
    if options.criteo:
        raw_features = [name for name in load_spec("criteo").features if not name.endswith("_ctr")]
        entries = {
            f"{name}, noise {noise}": {
                "model": name,
                "noise": noise,
                "against": against and f"{against}, noise {noise}",
            }
            for noise in (0, 2)
            for name, against in {"dbnlr": None, "fdnn": "dbnlr"}.items()
        }
        _print_ranking(options, "criteo", options.criteo, entries, f"model.features={json.dumps(raw_features)}")


def _redraw_labels(path: Path, random: np.random.Generator) -> None:
    """Also adds `same_day_positives`, a feature that leaks: the user's positive labels on the row's own day."""
    impressions = pd.read_csv(path)
    # A row's label and outcomes stay together, so an outcome that reached its own row would reveal the label.
    names = ["long_view", "is_click", "is_like", "is_profile_enter", "play_time_ms", "comment_stay_time"]
    impressions[names] = impressions[names].to_numpy()[random.permutation(len(impressions))]
    impressions["same_day_positives"] = impressions.groupby(["user_id", "date"])["long_view"].transform("sum")
    impressions.to_csv(path, index=False)


def check_label_leakage(options: Namespace) -> None:
    if not options.kuairand:
        raise SystemExit("Specify --kuairand DIR.")
    print_table_header("KuaiRand with labels and outcomes shuffled", "Features", "Test AUC", "Standard errors from .5")
    leak = ["--set=tables.log.columns.same_day_positives=int", "--set=features.leak={number: same_day_positives}"]
    with TemporaryDirectory(dir=options.directory) as directory:
        data_directory, random = Path(directory, "data"), np.random.default_rng(0)
        data_directory.mkdir()
        for path in sorted(options.kuairand.glob("*.csv*")):
            copy = shutil.copyfile(path, data_directory / path.name)
            if path.name.startswith("log_standard_"):
                _redraw_labels(copy, random)
        arguments = ["--data", data_directory, "--store", f"{directory}/store", "--json"]
        for name, settings in {"As built in": [], "With the user's positive labels of the same day": leak}.items():
            test = measure_clickmill("run", "kuairand", *arguments, *settings).json["test"]
            standard_error = np.sqrt((test["rows"] + 1) / (12 * test["clicks"] * (test["rows"] - test["clicks"])))
            print_table_row(name, f"{test['auc']:.4f}", f"{abs(test['auc'] - 0.5) / standard_error:.1f}")
