"""The progress callback interface. The library itself never prints."""


class Progress:
    """Callbacks that do nothing. Subclass it to display messages or a progress bar."""

    def say(self, line: str) -> None:
        """Receive a status message.

        Args:
            line: Text for the user.
        """

    def skip(self, reason: str) -> None:
        """Receive notice that an input was skipped.

        Args:
            reason: An error message that names the input.
        """

    def advance(self, activity: str, share_done: float, seconds_left: float | None = None) -> None:
        """Receive a progress update.

        Args:
            activity: The current step.
            share_done: The completed fraction of the whole job, in [0, 1].
            seconds_left: The estimated remaining time, or None if it is unknown.
        """
