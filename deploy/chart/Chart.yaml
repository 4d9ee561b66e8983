apiVersion: v2
name: memtrace
description: Traces the native memory of pods that grow, and keeps it past their OOM kills
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
