# A HyperPodPyTorchJob, which Regrow runs as it stands. See docs/how-to/hyperpod-manifests.md.
#   NUM_NODES=2 IMAGE=my-registry/trainer:1 regrow validate examples/hyperpod_job.yaml
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: elastic-tokens
spec:
  nprocPerNode: "1"
  elasticPolicy: {minReplicas: 1, maxReplicas: 4, replicaIncrementStep: 1}
  runPolicy: {jobMaxRetryCount: 2}
  replicaSpecs:
    - replicas: ${NUM_NODES}
      template:
        spec:
          volumes: [{name: shared, persistentVolumeClaim: {claimName: shared}}]
          containers:
            - name: main
              image: ${IMAGE}  # with Regrow installed, and this folder at /examples
              volumeMounts: [{name: shared, mountPath: /shared}]  # for the checkpoints
              command: [bash, -c]
              args:
                - |
                  cd /examples &&
                  hyperpodrun --nnodes=${NNODES} --nproc-per-node=${NPROC_PER_NODE} \
                    elastic_tokens.py --steps ${STEPS:-300}
