"""Exports, and the Ranker that scores raw requests from one. Each module imports only those after it.

mlflow_model       the MLflow model of a registered version
exporter           writes an export, with samples, table_writers, input_columns and export_directory
ranker             loads an export and scores requests
request_features   a request's feature-table rows
request_parsing    converts a request's Python values to typed columns
request_plan       the steps that compute the projection from a request's columns
request_pages      groups a request's rows into pages
request_graph      the nodes that a model needs
joined_tables, mapped_tables, export_record        what an export stores

The modules from `ranker` on import neither Spark, Delta nor MLflow.
"""
