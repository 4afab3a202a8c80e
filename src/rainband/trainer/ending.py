"""What follows a loop's last step: the model becomes the run's result, and the lead exports it."""

from rainband.errors import ModelError
from rainband.trainer.code.tracebacks import users_traceback
from rainband.trainer.driver import Driver
from rainband.trainer.setup import Setup


class NoResult(BaseException):
    """Skips the code after a loop, which would take a paused or stale model for the result."""


class Ending:
    def __init__(self, driver: Driver, setup: Setup) -> None:
        self._driver, self._setup = driver, setup
        self._has_result: bool | None = None
        self._is_exported = False

    def after_loop(self) -> None:
        """It has had its last step, or `run.stop` was called. The user's code may go on."""
        if not self._driver.is_done:
            self._driver.stop_run()
        if self._setup.own_loop and not self._take_result():
            raise NoResult
        self._export()

    def after_code(self) -> None:
        """All of the user's code has run, and may have left its loop early."""
        if not self._driver.is_done:
            self._driver.stop_run()
            self._export()
        elif self._setup.own_loop and self._has_result:
            self._mention_late_changes()

    def _take_result(self) -> bool:
        if self._has_result is None:
            self._has_result = self._driver.take_result()
        return self._has_result

    def _export(self) -> None:
        driver, export = self._driver, None if self._is_exported else self._setup.export
        self._is_exported = True
        if export and driver.is_lead() and self._take_result():
            try:
                export(driver.replica.module, driver.files())
            except Exception as error:  # failing the run now would only withhold the model
                report = users_traceback(error, self._setup.recipe.path.parent)
                print(f"export failed, so its files may be missing: {report}", flush=True)

    def _mention_late_changes(self) -> None:
        try:
            late = self._driver.find_changes()
            names = [*late.edits, *late.untrained]
        except ModelError:
            names = ["the model"]
        if names:
            print(
                f"{names[0]} was changed after the loop, and the result is without that", flush=True
            )
