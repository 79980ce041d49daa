"""`clickmill schema`"""

import json

from jobs.commandline.app import run_as_script
lazy from jobs.workflows.schema import get_spec_schema


def command() -> None:
    """Print the JSON Schema of a spec, with which an editor completes and checks its keys."""
    print(json.dumps(get_spec_schema(), indent=1))


if __name__ == "__main__":
    run_as_script(command)
