# Training on two GPU nodes. RUN is the directory that `clickmill train --prepare` prints. A retry resumes.
apiVersion: v1
kind: Service
metadata: {name: clickmill-train}
spec:
  clusterIP: None
  selector: {job-name: clickmill-train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: clickmill-train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  template:
    spec:
      subdomain: clickmill-train
      restartPolicy: Never
      containers:
        - name: worker
          image: clickmill
          command: [torchrun, --nnodes=2, --nproc-per-node=4, "--node-rank=$(NODE)"]
          args: [--master-addr=clickmill-train-0.clickmill-train, -m, ctr_models.distributed.worker, "$(RUN)"]
          env:
            - {name: RUN, value: "s3://models/avito/models/avito/RUN"}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          envFrom: [{secretRef: {name: clickmill}}]
          resources: {limits: {nvidia.com/gpu: 4}}
          volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
      volumes: [{name: shared-memory, emptyDir: {medium: Memory}}]
