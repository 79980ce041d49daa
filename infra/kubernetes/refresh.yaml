# The daily refresh on one GPU node, for sites without Airflow.
# The secret `clickmill` holds the AWS variables and MLFLOW_TRACKING_URI.
apiVersion: batch/v1
kind: CronJob
metadata: {name: clickmill-refresh}
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Bad input, which a retry would not fix.
          - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: refresh
              image: clickmill
              command: [sh, -c]
              args:
                - >-
                  clickmill refresh "$SPEC" --data "$DATA" --store "$STORE" --workers 4
                  --date "`date -u -d yesterday +%F`"
              env:
                - {name: SPEC, value: avito}
                - {name: DATA, value: "s3://logs/avito"}
                - {name: STORE, value: "s3://models/avito"}
              envFrom: [{secretRef: {name: clickmill}}]
              resources: {limits: {nvidia.com/gpu: 4}}
