"""The transforms of ingestion, on relations of Arrow tables.

Besides a table's own columns, rows carry these internal ones:

    _at       the row's own time, in microseconds, or its row number if the table is row-ordered
    _time     the time of the first row of the row's page (main table only)
    _day      the partition day
    _source   the index of the row's source file in the sequence that is being processed
    _row      the row's number, from 0
    _reason   why the row is rejected, or null. `_detail` has the explanation and `_text` the row's text

The first three are stored. An invalid row is never dropped: it gets a `_reason`, and is written with the rejected rows.
"""
