# A Ray cluster for Firedamp without the chart. It needs the KubeRay operator, and your build of cluster/Dockerfile.
#
#   kubectl create secret generic firedamp-ray --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl apply -f cluster/raycluster.yaml
#   head=$(kubectl get pod -l ray.io/cluster=firedamp,ray.io/node-type=head -o name)
#   kubectl exec -it "$head" -- firedamp run soak --target URL --ray auto --workers 3
#   kubectl exec "$head" -- tar -c runs | tar -x
#
# A run's folder is on the node where it was started, and goes with that pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: firedamp-ray
data:
  # With this file in its home, Ray asks no cloud metadata service.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: firedamp
spec:
  headGroupSpec:
    rayStartParams:
      include-dashboard: "false"
      num-cpus: "1"
      num-gpus: "0"
      resources: '"{\"TPU\": 0}"'
      object-store-memory: "104857600"
      node-manager-port: "6380"
    template: &node
      metadata:
        labels:
          firedamp/tester: "true"  # no fault touches such a pod
      spec:
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: firedamp:0.1.0
            workingDir: /tmp
            env:
              - {name: HOME, value: /tmp}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: firedamp-ray, key: auth_token}}}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
            # KubeRay's own probes need wget and Ray's dashboard, which the image lacks.
            readinessProbe: {tcpSocket: {port: 6380}, periodSeconds: 2}
            livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 120}
            resources:
              requests: {cpu: "1", memory: 2Gi}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
              - {name: home, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
          - {name: home, configMap: {name: firedamp-ray}}
  workerGroupSpecs:
    - groupName: drivers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        num-cpus: "1"
        num-gpus: "0"
        resources: '"{\"TPU\": 0}"'
        object-store-memory: "104857600"
        node-manager-port: "6380"
      template: *node
