"""Set-up of what pip cannot install: Spark's extra jars and the Horovod build."""
