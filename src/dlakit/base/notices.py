"""Things that the user should know, and that do not stop the job."""

import logging

LOGGER = logging.getLogger("dlakit")


def notice(message: str) -> None:
    LOGGER.warning("%s", message)
