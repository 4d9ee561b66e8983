apiVersion: apps/v1
kind: DaemonSet
{{ include "memtrace.metadata" . }}
spec:
  selector:
    matchLabels:
      {{- include "memtrace.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "memtrace.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ toToml .Values.config | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostPID: true
      # A Service named memtraced would otherwise set MEMTRACED_* variables.
      enableServiceLinks: false
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with index $.Values $key }}{{ dict $key . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: memtraced
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --kubernetes
            - --config=/etc/memtrace/memtraced.toml
            - --http=0.0.0.0:{{ .Values.httpPort }}
          env:
            - name: MEMTRACED_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: MEMTRACED_TOKEN
              valueFrom: {secretKeyRef: {name: {{ .Values.existingSecret | default .Release.Name }}, key: token}}
            {{- if .Values.caConfigMap }}
            - {name: SSL_CERT_DIR, value: /etc/memtrace-ca}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: {{ .Values.httpPort }}}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 30, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 10}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: {{ .Values.sysAdmin }}
            {{- /* The kernel shows another process's filter only to one that has none. */}}
            seccompProfile: {type: {{ ternary "Unconfined" "RuntimeDefault" .Values.sysAdmin }}}
            # The default profile forbids looking into other containers' processes.
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_OVERRIDE{{ if .Values.sysAdmin }}, SYS_ADMIN{{ end }}]
          volumeMounts:
            - {name: history, mountPath: /var/lib/memtrace}
            - {name: config, mountPath: /etc/memtrace, readOnly: true}
            {{- if .Values.caConfigMap }}
            - {name: ca, mountPath: /etc/memtrace-ca, readOnly: true}
            {{- end }}
            - {name: run, mountPath: /run/memtrace}
            - {name: tmp, mountPath: /tmp}
            # The budget and the gate go by the limits of each pod's cgroup, and of those above it.
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
      volumes:
        - {name: history, hostPath: {path: {{ .Values.hostPath }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        {{- with .Values.caConfigMap }}
        - {name: ca, configMap: {name: {{ . }}}}
        {{- end }}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
