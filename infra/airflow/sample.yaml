# The pipeline of `make airflow`. Relative paths start at this file's directory.
spec: avito
data: ../../clickmill-demo/airflow/data
store: ../../clickmill-demo/airflow/store
start: 2015-04-28
end: 2015-04-30
retry_minutes: 0.5
set: ["model={name: deepfm}"]
spark:
  conf: {spark.sql.shuffle.partitions: 8, spark.driver.memory: 2g, spark.ui.enabled: "false"}
