"""Reads, joins and projects the input rows of the stages. Each module imports only those after it.

reader         the impressions, events and queries of a batch of days
projections    the columns that the stages need
fixed_values   checks the types of `serve_as` values
labels         outcomes and exclusions
row_features   features of a single row
joins          joins the tables, and computes a joined table's columns before the join
sources        resolves the spec's columns and expressions
graph          the nodes that describe how each column is computed
"""
