"""The arithmetic of batch overlap. Imports no torch."""

from fractions import Fraction

from backflow.errors import BackflowError


def count_shared_rows(overlap: float, batch_size: int) -> int:
    """⌊overlap × batch⌋ of the decimal as written; in binary, 0.29 × 100 is less than 29.

    >>> count_shared_rows(0.29, 100)
    29
    """
    return int(Fraction(str(overlap)) * batch_size)


def check_batch_fits(batch_size: int, overlap: float, examples: int) -> None:
    def count_distinct(size: int) -> int:
        return 2 * size - count_shared_rows(overlap, size)

    if count_distinct(batch_size) > examples:
        largest = next(size for size in range(min(batch_size, examples), -1, -1) if count_distinct(size) <= examples)
        raise BackflowError(
            f"batch_size={batch_size}: at overlap {overlap:g}, A and B need {count_distinct(batch_size)} different "
            f"training examples, and there are {examples}. Use a batch_size of at most {largest}."
        )
