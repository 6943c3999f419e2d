"""Errors caused by the user's input. Entry points print them without a traceback."""


class UserError(Exception):
    """An invalid config, argument, file or directory. The message names the cause."""


class UnreadableVideoError(UserError):
    """A video from which no frame can be decoded.

    Attributes:
        path: The path of the video.
        reason: The cause, as a lowercase clause such as "the file is empty".
    """

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}"
