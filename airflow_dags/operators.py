"""Operators that run a Clickmill command for the day of a DAG run.

No setting is a template field or is interpreted by a shell, so paths and overrides reach the command verbatim.
"""

import shlex
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import BaseOperator, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException

# Returns a command's arguments for a day.
ArgumentBuilder = Callable[[date], list[str]]

DAY_TASK_ID = "day"
_JOBS_DIRECTORY = Path(__file__).parents[1] / "jobs"
_USER_ERROR_STATUS = 2  # The exit status for invalid input, which a retry cannot fix.


def get_refresh_day(logical_date: datetime | None, now: datetime) -> date:
    """Return the UTC day of `logical_date`, or yesterday if it is None or that day has not ended."""
    yesterday = now.astimezone(UTC).date() - timedelta(days=1)
    return min(logical_date.astimezone(UTC).date(), yesterday) if logical_date else yesterday


class SelectDayOperator(BaseOperator):
    """Pushes the run's day to XCom, so that all tasks use the same day even if the run crosses midnight."""

    def execute(self, context: Context) -> str:
        return get_refresh_day(context.get("logical_date"), datetime.now(UTC)).isoformat()


def _get_selected_day(context: Context) -> date:
    return date.fromisoformat(context["ti"].xcom_pull(task_ids=DAY_TASK_ID))


class CommandOperator(BaseOperator):
    """Runs `clickmill COMMAND_NAME` in a subprocess.

    `launcher` is prepended to the command. If it contains `{command}`, the shell-quoted command is substituted instead.
    """

    def __init__(
        self, *, command_name: str, build_arguments: ArgumentBuilder, launcher: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._command_name, self._build_arguments, self._launcher = command_name, build_arguments, launcher
        self._hook: SubprocessHook | None = None

    def execute(self, context: Context) -> None:
        if exit_status := self._run_command(context):
            raise AirflowException(f"clickmill {self._command_name} exited with status {exit_status}.")

    def on_kill(self) -> None:
        if self._hook:
            self._hook.send_sigterm()

    def _build_command(self, day: date) -> list[str]:
        command = ["clickmill", self._command_name, *self._build_arguments(day)]
        if any("{command}" in argument for argument in self._launcher):
            return [argument.replace("{command}", shlex.join(command)) for argument in self._launcher]
        return [*self._launcher, *command]

    def _run_command(self, context: Context) -> int:
        """Return the exit status. Invalid input fails the task without a retry."""
        self._hook = SubprocessHook()
        exit_status, last_line = self._hook.run_command(self._build_command(_get_selected_day(context)))
        if exit_status == _USER_ERROR_STATUS:
            raise AirflowFailException(last_line)
        return exit_status


class ArrivalSensor(BaseSensorOperator, CommandOperator):
    """Polls by running its command until that exits with status 0."""

    def poke(self, context: Context) -> bool:
        return self._run_command(context) == 0


class SparkJobOperator(SparkSubmitOperator):
    """Runs jobs/COMMAND_NAME.py with spark-submit. Invalid input fails the task without a retry."""

    template_fields: Sequence[str] = ()

    def __init__(self, *, command_name: str, build_arguments: ArgumentBuilder, **kwargs: Any) -> None:
        script = _JOBS_DIRECTORY / f"{command_name}.py"
        defaults: dict[str, Any] = {"application": str(script), "name": f"clickmill-{command_name}"}
        super().__init__(**defaults | kwargs)
        self._build_arguments = build_arguments

    def execute(self, context: Context) -> None:
        self.application_args = self._build_arguments(_get_selected_day(context))
        try:
            super().execute(context)
        except AirflowException as error:
            # SparkSubmitHook reports the exit status only in its message.
            if f"Error code is: {_USER_ERROR_STATUS}." in str(error):
                raise AirflowFailException(str(error)) from None
            raise
