"""Functions on Arrow arrays that both engines call. Their results equal those of Spark SQL, as they are stored."""
