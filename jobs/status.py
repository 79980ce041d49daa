"""`clickmill status`"""

from dataclasses import asdict

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
lazy from jobs.storage.store import Store
lazy from jobs.workflows.status import Status, VersionStatus, load_status
lazy from schemas.loading import load_spec


def _format_version(entry: VersionStatus) -> str:
    auc, logloss = (f"{entry.metrics[key]:.4f}" if key in entry.metrics else "n/a" for key in ("auc", "logloss"))
    line = f"{entry.version:>4}  {entry.date}  AUC {auc}  logloss {logloss}  {entry.bundle}"
    return f"{line}  (forced)" if entry.forced else line


def _format_status(status: Status) -> str:
    champion = f"version {status.champion}" if status.champion else "none"
    if status.champion and status.held:
        champion += ", pinned by `rollback --hold`"
    features = status.features and "{rows:,} rows through {through} in {table}".format(**asdict(status.features))
    sections = {
        "Versions": [_format_version(entry) for entry in status.versions],
        "Quarantined days": [f"  {day}  {reason}" for day, reason in status.quarantined.items()],
        "Latest refreshes": [
            f"  {refresh.date}{' (full)' * refresh.full}  {refresh.reason or 'Unfinished.'}"
            for refresh in status.refreshes
        ],
    }
    lines = [f"Champion: {champion}", f"Features: {features or 'not built'}"]
    return "\n".join(lines + [line for title, rows in sections.items() if rows for line in ("", title, *rows)])


def command(spec_name: SpecName, store: StorePath, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the champion, the feature table, quarantined days and the latest refreshes."""
    spec = load_spec(spec_name, overrides or ())

    status = load_status(spec, Store(store))
    print_result(asdict(status), _format_status(status), as_json)


if __name__ == "__main__":
    run_as_script(command)
