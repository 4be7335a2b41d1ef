"""Stated limits, far above real use, so that a slip of the keyboard is refused at once."""

from alibi_plugin.errors import UserError

MAX_LENGTH = 2**24  # float32 holds every distance up to here exactly


def check_length(length: int, flag: str) -> None:
    if not 1 <= length <= MAX_LENGTH:
        raise UserError(f"{flag} must be between 1 and {MAX_LENGTH:,}, not {length:,}")
