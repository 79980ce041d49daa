"""Users' Spark SQL row expressions: an Arrow evaluator for those on the allowlist, and overflow and conversion checks.

Spark's ANSI mode would also change type coercion, and fail on a division by zero or an index out of range. It is
therefore disabled, and each expression gets a companion that describes its first failure on a row. Both are assembled
from slices of the user's text, because SQLGlot's SQL generator does not preserve every expression.
"""
