# One sweep on a cluster of its own, which grows to 8 GPU pods and is deleted afterwards.
# Set the image (rayproject/ray:2.61.0-py311-gpu with raytrain installed) and the bucket, make the secret,
# and `kubectl apply -f` this file:
#   kubectl create secret generic bucket --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain
spec:
  entrypoint: python -m raytrain.tune diffusion scaling.gpus_per_worker=1 --out s3://your-bucket/diffusion
  # A retry runs the same command, which resumes.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  # It submits from inside the head's pod.
  submissionMode: SidecarMode
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      # No CPUs on offer, so that no trial runs beside the driver.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image your-registry/raytrain:latest
              envFrom: [{secretRef: {name: bucket}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            # Add your provider's node selector and toleration for spot nodes here.
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
