# The smoke suite as a Kubernetes Job. Put your image in both places, by digest:
#   sed 's|registry.example.com/trtllm-overlay:candidate|REPO@sha256:...|' ci/smoke-job.yaml | kubectl create -f -
#   kubectl logs --follow --pod-running-timeout=30m job/trtllm-overlay-smoke
#   kubectl logs job/trtllm-overlay-smoke | grep '^{"format"' > report.json
apiVersion: batch/v1
kind: Job
metadata:
  name: trtllm-overlay-smoke
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 10800
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: smoke
          image: registry.example.com/trtllm-overlay:candidate
          # Not `command`: NVIDIA's entry point sets up CUDA's forward compatibility, then runs these.
          args:
            - python3
            - -m
            - trtllm_overlay_smoke
            - --json
            - --out=/results
            - --image-reference=registry.example.com/trtllm-overlay:candidate
          resources:
            requests:
              cpu: "8"
              memory: 48Gi
            limits:
              nvidia.com/gpu: 2
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: results
              mountPath: /results
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
        # Use a persistentVolumeClaim here to keep the JUnit XML and the whole server logs.
        - name: results
          emptyDir: {}
