"""Rounding whole numbers."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def power_of_two_above(number: int) -> int:
    """The smallest that is at least `number`."""
    return 1 << (number - 1).bit_length()


def power_of_two_below(number: int) -> int:
    """The largest that is at most `number`."""
    return 1 << (number.bit_length() - 1)
