image:
  repository: memtrace
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# memtraced's options, as its config file takes them.
config:
  when-growing: true
  max-disk: 1GiB
  # gate: true
  # exclude-namespace: [kube-system]
  # push: http://pyroscope.monitoring:4040

# More variables, such as MEMTRACED_PUSH_HEADER from a Secret.
env: []

# A ConfigMap with the PEM files of your own certificate authorities, for `push` and debuginfod.
caConfigMap: ""

# Needed on kernels before 6.6, for the gate in pods that have a seccomp profile, and for a process
# whose first thread has exited. It also takes off the daemon's own profile, which some versions of
# CRI-O make too strict.
sysAdmin: false

# Where history is kept on each node.
hostPath: /var/lib/memtrace

# Of /metrics, /debug/pprof and /healthz.
httpPort: 7071

# A Secret whose key `token` is the bearer token for that port. Empty has one made.
existingSecret: ""

# The kernel charges the BPF maps to the pod: 128 MB when they hold a million blocks.
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {cpu: "1", memory: 1Gi}

podAnnotations: {}
nodeSelector:
  kubernetes.io/os: linux
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
tolerations:
  - operator: Exists
priorityClassName: ""
