---
# Source: memtrace/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: memtrace
  namespace: memtrace
  labels:
    app.kubernetes.io/name: memtrace
    app.kubernetes.io/instance: memtrace
---
# Source: memtrace/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: memtrace
  namespace: memtrace
  labels:
    app.kubernetes.io/name: memtrace
    app.kubernetes.io/instance: memtrace
data:
  memtraced.toml: |
    max-disk = "1GiB"
    when-growing = true

---
# Source: memtrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: memtrace
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: memtrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: memtrace
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: memtrace}
subjects:
  - {kind: ServiceAccount, name: memtrace, namespace: memtrace}

---
# Source: memtrace/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memtrace
  namespace: memtrace
  labels:
    app.kubernetes.io/name: memtrace
    app.kubernetes.io/instance: memtrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memtrace
      app.kubernetes.io/instance: memtrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: memtrace
        app.kubernetes.io/instance: memtrace
      annotations:
        checksum/config: f46fd34ca64f4065ecb3c30016ff1866451b0c3651e1b894c06a077fbb948c24
    spec:
      serviceAccountName: memtrace
      hostPID: true
      # A Service named memtraced would otherwise set MEMTRACED_* variables.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
      tolerations:
      - operator: Exists
      containers:
        - name: memtraced
          image: "memtrace:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --kubernetes
            - --config=/etc/memtrace/memtraced.toml
            - --http=0.0.0.0:7071
          env:
            - name: MEMTRACED_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: MEMTRACED_TOKEN
              valueFrom: {secretKeyRef: {name: memtrace, key: token}}
          ports:
            - {name: http, containerPort: 7071}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 30, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 10}
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
            requests:
              cpu: 20m
              memory: 128Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            # The default profile forbids looking into other containers' processes.
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_OVERRIDE]
          volumeMounts:
            - {name: history, mountPath: /var/lib/memtrace}
            - {name: config, mountPath: /etc/memtrace, readOnly: true}
            - {name: run, mountPath: /run/memtrace}
            - {name: tmp, mountPath: /tmp}
            # The budget and the gate go by the limits of each pod's cgroup, and of those above it.
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
      volumes:
        - {name: history, hostPath: {path: /var/lib/memtrace, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: memtrace}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
