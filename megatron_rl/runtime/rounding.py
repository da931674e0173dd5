"""Whole-number arithmetic that rounds up."""


def divide_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return divide_up(number, multiple) * multiple
