"""Runs functions on Arrow tables in parallel, on threads or on Spark. Each module imports only those after it.

projection   adds the values of users' expressions to a relation
joins        left, semi and anti joins
scans        relations over tasks and Parquet files
relation     a lazy plan that produces Arrow tables
selection    chooses the engine
embedded     the engine without a JVM
spark/       the engine on Spark, and its session
job          the interface that an engine implements
"""
